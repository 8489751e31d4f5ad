"""Fill in the templates. A page is one HTML file, with no scripts and no outside requests."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from demur.bundle.classification import ClassifierManifest
from demur.bundle.contents import AnyBundle
from demur.datasets.labels import UNLABELLED
from demur.evaluation.classification.methods import answers_by_method
from demur.evaluation.classification.results import ClassifierEvaluation
from demur.evaluation.report.charts import method_charts
from demur.evaluation.report.confusion import confusion_matrices
from demur.evaluation.report.gallery import Picture
from demur.evaluation.results import Figures
from demur.evaluation.scoring import Scored
from demur.system.text import percent
from demur.tasks.description import promises


def figures_page(bundle: AnyBundle, figures: Figures) -> str:
    """Return a page of a bundle's promises and some figures. It serves any task."""
    return _render(
        "figures.html",
        name=bundle.name,
        version=bundle.manifest.version,
        promises=promises(bundle.manifest),
        figures=figures,
    )


def classifier_page(
    manifest: ClassifierManifest,
    evaluation: ClassifierEvaluation,
    scored: Scored,
    gallery: dict[str, list[Picture]],
) -> str:
    """Return a classifier's page, with charts and confusion matrices if any image has a label.

    Args:
        manifest: The bundle's.
        evaluation: Its figures.
        scored: The answers on the familiar images, from which those were measured.
        gallery: The pictures to show, under their titles.
    """
    labelled = scored.rows(scored.labels != UNLABELLED)
    charts = []
    confusions = {}
    if len(labelled) > 0:
        methods = answers_by_method(labelled, manifest)
        charts = method_charts(methods, labelled.labels, manifest.thresholds.confidence)
        confusions = confusion_matrices(methods, labelled.labels, manifest.labels)
    return _render(
        "classification.html",
        evaluation=evaluation,
        promises=promises(manifest),
        verdicts=evaluation.verdict_tables(),
        charts=charts,
        confusions=confusions,
        gallery=gallery,
    )


def _render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    """Return the one environment, which keeps each template once it is compiled."""
    environment = Environment(
        loader=PackageLoader("demur.evaluation.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    return environment
