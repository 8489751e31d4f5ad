"""The HTML reports. These two are kept in bundles, so they hold no images."""

from demur.bundle.contents import ClassifierBundle, RegressionBundle
from demur.evaluation.classification.results import measure
from demur.evaluation.classification.verdicts import Verdicts
from demur.evaluation.report.pages import classifier_page, figures_page
from demur.evaluation.results import Figures
from demur.evaluation.scoring import Scored
from demur.tasks.description import summarise

_CALIBRATION_NOTE = (
    "These are the images that set the thresholds; nothing was fitted to them. For figures from "
    "other images, and for foreign ones, run demur evaluate."
)


def calibration_report(bundle: ClassifierBundle, scored: Scored) -> str:
    """Return a classifier's own report, from its answers on the images that set its thresholds."""
    evaluation = measure(
        bundle, scored, foreign={}, notes=[_CALIBRATION_NOTE], verdicts=Verdicts(), changes=[]
    )
    return classifier_page(bundle.manifest, evaluation, scored, {})


def regression_report(bundle: RegressionBundle) -> str:
    """Return a regression's own report, from the figures in its manifest."""
    summary = summarise(bundle.manifest)
    return figures_page(bundle, Figures([summary.caption], [summary.figures]))
