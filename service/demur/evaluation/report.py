"""The report: one HTML file with no scripts and no outside requests."""

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from demur.bundle.contents import Bundle
from demur.datasets.labels import UNLABELLED
from demur.evaluation.charts import charts, confusion, notable_classes
from demur.evaluation.gallery import Picture
from demur.evaluation.methods import DEFAULT, answers_by_method
from demur.evaluation.results import Evaluation, measure
from demur.evaluation.scoring import Scored
from demur.evaluation.text import Figures, verdict_tables
from demur.system.text import percent
from demur.tasks.description import promises, summarise

_CALIBRATION_NOTE = (
    "These are the images that set the thresholds; nothing was fitted to them. For figures from "
    "other images, and for foreign ones, run demur evaluate."
)


def calibration_report(bundle: Bundle, scored: Scored) -> str:
    """The report kept in a bundle. Like the bundle, it holds no images."""
    evaluation = measure(bundle, scored, {}).model_copy(update={"notes": [_CALIBRATION_NOTE]})
    return render(bundle, evaluation, scored, {})


def render(
    bundle: Bundle, evaluation: Evaluation, scored: Scored, gallery: dict[str, list[Picture]]
) -> str:
    manifest, labelled = bundle.manifest, scored.rows(scored.labels != UNLABELLED)
    figures = {}
    if len(labelled):
        methods, labels = answers_by_method(labelled, manifest), labelled.labels
        shown = notable_classes(methods[DEFAULT], labels)
        figures = {
            "charts": charts(methods, labels, manifest.thresholds.confidence),
            "confusions": {
                name: confusion(answers, labels, shown, manifest.labels)
                for name, answers in methods.items()
            },
        }
    return _template("report.html").render(
        evaluation=evaluation,
        promises=promises(manifest),
        verdicts=verdict_tables(evaluation),
        gallery=gallery,
        **figures,
    )


def regression_report(bundle: Bundle, figures: Figures | None = None) -> str:
    summary = summarise(bundle.manifest)
    lines, tables = figures or ([summary.caption], [summary.figures])
    return _template("regression.html").render(
        name=bundle.name,
        version=bundle.manifest.version,
        promises=promises(bundle.manifest),
        lines=lines,
        tables=tables,
    )


def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("demur.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    return environment.get_template(name)
