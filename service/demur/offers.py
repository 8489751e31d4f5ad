"""Which options a bundle can honour."""

from demur.bundle.manifest import Manifest
from demur.errors import UnprocessableError
from demur.schema import Options
from demur.uncertainty.intervals import conformal_rank

MAX_DRAWS = 10_000_000
"""The most classes × samples, or outputs × passes, that one image may ask for."""
DEFAULT_NOISE_STD = 0.01
_ADF = frozenset({"noise_std", "corrected"})
_USED_BY = {
    "classification": {
        "calibrated": {"gamma", "samples", "logits", "spread", "coverage"},
        "votes": {"gamma", "samples", "logits", "spread"},
        "dropout": {"gamma", "passes"},
        "adf": {"gamma", "samples", "passes", *_ADF},
    },
    # The intervals were calibrated on the bundle's own passes, and hold for no others.
    "regression": {
        "calibrated": {"coverage", *_ADF},
        "dropout": {"coverage"},
        "adf": {"coverage", *_ADF},
    },
}


def noise_std(options: Options) -> float:
    if options.noise_std is None:
        return DEFAULT_NOISE_STD if options.method == "adf" else 0.0
    return options.noise_std


def check_options(options: Options, manifest: Manifest) -> None:
    """An option that would change nothing is an error, lest the caller rely on it."""
    if options.model_fields_set and (fault := _fault(options, manifest)):
        raise UnprocessableError(fault, "invalid_option")


def _fault(options: Options, manifest: Manifest) -> str | None:
    methods, method, dropout = _USED_BY[manifest.task], options.method, manifest.dropout
    if method not in methods:
        return f"method={method} does not apply to {manifest.task}."
    if unused := options.model_dump(exclude_defaults=True).keys() - methods[method] - {"method"}:
        name = min(unused)
        users = " or ".join(f"method={other}" for other in methods if name in methods[other])
        return f"{name} needs {users}." if users else f"{name} does not apply to {manifest.task}."
    if method == "dropout" and not dropout:
        return "This bundle has no MC dropout: export it with --dropout or --adf."
    if (method == "adf" or options.noise_std) and not (dropout and dropout.adf):
        return "This bundle has no ADF: export it with --adf."
    most = MAX_DRAWS // manifest.output_size
    for name, count in {"samples": options.samples, "passes": options.passes}.items():
        if (count or 0) > most:
            return f"With {manifest.output_size:,} outputs, {name} can be at most {most:,}."
    if options.coverage:
        images = manifest.calibration_images
        calibration = manifest.calibration
        if calibration and (calibration.labelled < images or calibration.blank_rows):
            return "Prediction sets need a bundle whose calibration images all had labels."
        if conformal_rank(options.coverage, images) >= images:
            highest = int(1e4 * images / (images + 1)) / 1e4
            return f"With {images:,} calibration images, coverage can be at most {highest}."
    return None
