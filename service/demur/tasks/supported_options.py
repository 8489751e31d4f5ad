"""Refuse the options that a bundle cannot honour.

An option that would change nothing is an error too, lest the caller rely on it.
"""

from collections.abc import Mapping, Set

from demur.bundle.manifest import Manifest
from demur.errors import UnprocessableError
from demur.schema import Options
from demur.uncertainty.intervals import conformal_rank

MAX_DRAWS = 10_000_000
"""The most classes × samples, or outputs × passes, that one image may ask for."""
DEFAULT_NOISE_STD = 0.01


def invalid_option(message: str) -> UnprocessableError:
    """Return the error for an option that cannot be honoured."""
    return UnprocessableError(message, "invalid_option")


def noise_std(options: Options) -> float:
    """Return the noise that ADF is to carry through the network. Zero means no ADF."""
    if options.noise_std is not None:
        return options.noise_std
    return DEFAULT_NOISE_STD if options.method == "adf" else 0.0


def check_applicable(options: Options, used_by: Mapping[str, Set[str]], task: str) -> None:
    """Refuse a method that the task lacks, and an option that the method does not read.

    Args:
        options: What the caller gave.
        used_by: The options that each of the task's methods reads.
        task: The task's name.
    """
    if options.method not in used_by:
        raise invalid_option(f"method={options.method} does not apply to {task}.")
    given = options.model_dump(exclude_defaults=True).keys() - {"method"}
    unused = given - used_by[options.method]
    if not unused:
        return
    name = min(unused)
    users = [f"method={method}" for method, names in used_by.items() if name in names]
    if users:
        raise invalid_option(f"{name} needs {' or '.join(users)}.")
    raise invalid_option(f"{name} does not apply to {task}.")


def check_graphs(options: Options, manifest: Manifest) -> None:
    """Refuse MC dropout or ADF where the bundle was exported without it."""
    dropout = manifest.dropout
    if options.method == "dropout" and dropout is None:
        raise invalid_option("This bundle has no MC dropout: export it with --dropout or --adf.")
    needs_adf = options.method == "adf" or bool(options.noise_std)
    if needs_adf and (dropout is None or not dropout.adf):
        raise invalid_option("This bundle has no ADF: export it with --adf.")


def check_draws(options: Options, outputs: int) -> None:
    """Refuse more samples or passes than one image with this many outputs may have."""
    limit = MAX_DRAWS // outputs
    for name, count in (("samples", options.samples), ("passes", options.passes)):
        if count is not None and count > limit:
            raise invalid_option(f"With {outputs:,} outputs, {name} can be at most {limit:,}.")


def check_coverage(options: Options, images: int) -> None:
    """Refuse a coverage that this many calibration images cannot show."""
    if options.coverage is None or conformal_rank(options.coverage, images) < images:
        return
    highest = int(1e4 * images / (images + 1)) / 1e4
    raise invalid_option(f"With {images:,} calibration images, coverage can be at most {highest}.")
