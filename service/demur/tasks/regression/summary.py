"""A regression's part of a bundle's description."""

from demur.bundle.regression import RegressionManifest
from demur.system.text import percent
from demur.tasks.summary import LABELS_SHOWN, Summary


def summarise(manifest: RegressionManifest) -> Summary:
    """Say what a regression promises, and how far off each of its outputs is."""
    regression = manifest.regression
    coverage = percent(regression.coverage)
    measured = zip(manifest.labels, regression.rmse, regression.width, strict=True)
    rows = [(name, f"{rmse:.4g}", f"{width:.4g}") for name, rmse, width in measured]
    return Summary(
        outputs_title="Outputs",
        output_shape=regression.shape,
        settings=[],
        promises=[f"On average each output's interval holds the truth {coverage} of the time."],
        caption=f"On the {regression.images:,} unseen images that set the intervals:",
        figures=[("", "RMSE", "interval width"), *rows[:LABELS_SHOWN]],
    )
