"""Measure a bundle. The sets are opened here, and handed to the evaluator of its task."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from demur.bundle.locations import HEAD, Location
from demur.bundle.store import read_bundle
from demur.datasets.example import Example
from demur.datasets.joining import Data
from demur.datasets.labels import FOREIGN
from demur.datasets.layouts import FOR_EVALUATION, best_split
from demur.datasets.selection import Selection
from demur.errors import DataError, DemurError
from demur.evaluation.classification import evaluator as classification
from demur.evaluation.protocol import Evaluator, Inputs
from demur.evaluation.regression import evaluator as regression
from demur.evaluation.results import Evaluation
from demur.evaluation.review_tables import read_served_answers
from demur.runtime.engine import choose_engine
from demur.schema import RuntimeName
from demur.system.atomic import atomic_file
from demur.system.spelling import option

EVALUATORS: dict[str, Evaluator] = {"classification": classification, "regression": regression}


def evaluate_bundle(
    bundle: Location | None,
    data: Data,
    *,
    foreign: Location | Sequence[Data] = (),
    against: Location | None = None,
    out: Location | None = None,
    target: Sequence[str] = (),
    exclude: Sequence[str] = (),
    group_by: str | None = None,
    device: str = "auto",
    runtime: RuntimeName = "onnxruntime",
) -> Evaluation:
    """Measure a bundle, and judge whether each of its promises holds.

    Args:
        bundle: Its folder. None is the built-in `digits`.
        data: Familiar images, or a list of such sets.
        foreign: A set of images that should be flagged, or a list of such sets.
        against: An older bundle to compare with.
        out: A file for the HTML report.
        target: For regression, a table's columns if they are not headed as at export.
        exclude: Globs of files or folders to leave out of every set.
        group_by: A regular expression that takes the groups of `data` from its paths.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        runtime: What runs the network: `onnxruntime` or `openvino`.

    Raises:
        BundleError: A bundle cannot be read.
        DataError: The images cannot be read, or the bundle was fitted on all of them.
        DemurError: The report cannot be written, the bundles cannot be compared, or an option is
            for another task.
    """
    opened = read_bundle(bundle)
    report = None if out is None else _report_file(Path(out))
    evaluator = EVALUATORS[opened.manifest.task]

    examples = evaluator.open_familiar(opened.manifest, data, target, Selection(exclude, group_by))
    examples = best_split(examples, FOR_EVALUATION)
    familiar, labelled_foreign = _split_foreign(examples)
    foreign_sets = _open_foreign_sets(evaluator, foreign, Selection(exclude))
    if labelled_foreign:
        foreign_sets[f"labelled {FOREIGN}"] = labelled_foreign

    inputs = Inputs(
        examples=examples,
        familiar=familiar,
        foreign=foreign_sets,
        served=read_served_answers(data),
        older=None if against is None else read_bundle(against),
        engine=choose_engine(device, runtime=runtime),
    )
    outcome = evaluator.evaluate(opened, inputs)
    if report is not None:
        _write_report(report, outcome.render_report())
    return outcome.evaluation


def _split_foreign(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Return the familiar images, and those that are labelled as foreign."""
    familiar = [example for example in examples if example.label != FOREIGN]
    foreign = [example for example in examples if example.label == FOREIGN]
    if not familiar:
        raise DataError(
            f"Every image of {option('data')} is labelled {FOREIGN}, and they are measured against "
            f"familiar ones: add a set of those to {option('data')}."
        )
    return familiar, foreign


def _open_foreign_sets(
    evaluator: Evaluator, foreign: Location | Sequence[Data], selection: Selection
) -> dict[str, list[Example]]:
    """Return each set by name, without its labels and targets, which are not the bundle's."""
    if isinstance(foreign, str | PathLike):
        foreign = [foreign]
    sets = {}
    for number, data in enumerate(foreign, start=1):
        name = f"foreign set {number}" if isinstance(data, list) else str(data)
        examples = evaluator.open_foreign(data, selection)
        sets[name] = [replace(example, label=None, target=None) for example in examples]
    return sets


def _report_file(out: Path) -> Path:
    """Return the file that `out` means, unless the report could replace something of value."""
    is_folder = out.is_dir() or not out.suffix
    file = out / "evaluation.html" if is_folder else out
    if file.suffix.lower() not in (".html", ".htm"):
        raise DemurError(
            f"The report is HTML: give {option('out')} a name that ends in .html, not {out}."
        )
    if (file.parent / HEAD).exists():
        raise DemurError(f"{file.parent} is a bundle: write the report outside it.")
    return file


def _write_report(file: Path, html: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(file) as temporary:
            temporary.write_text(html, "utf-8")
    except OSError as error:
        raise DemurError(f"Cannot write {file}: {error.strerror}.") from error
