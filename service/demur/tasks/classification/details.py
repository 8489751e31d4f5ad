"""What a caller can ask to have added to one image's answer."""

import numpy as np
from numpy.typing import NDArray

from demur.runtime.backbone import BackboneOutput
from demur.schema import TOP_CLASSES, Logits
from demur.tasks.classification.head import LaplaceHead
from demur.tasks.classification.scores import likeliest_first
from demur.uncertainty.decision import Floats
from demur.uncertainty.intervals import conformal_rank
from demur.uncertainty.laplace.fusion import as_covariance
from demur.uncertainty.laplace.predictive import MAX_CLASSES_SAMPLED, sample_logits

_SPREAD_QUANTILES = (0.05, 0.95)


def leading_logits(head: LaplaceHead, image: BackboneOutput, labels: list[str]) -> Logits:
    """Return the posterior over the logits. Of many classes, only the leading ones are given."""
    mean, root = head.posterior_gaussian(image)
    count = min(MAX_CLASSES_SAMPLED, len(labels))
    classes = mean[0].topk(count).indices.sort().values
    return {
        "classes": [labels[index] for index in classes.tolist()],
        "mean": mean[0, classes].tolist(),
        "covariance": as_covariance(root[:, classes])[0].tolist(),
    }


def prediction_set(
    pmf: Floats, coverage: float, true_probabilities: NDArray[np.float32]
) -> list[int]:
    """Return the classes that hold the truth with chance `coverage`, likeliest first.

    The best guess is always in, which can only add to the coverage.

    Args:
        pmf: One image's.
        coverage: The chance asked for.
        true_probabilities: What each calibration image's own class got, descending.
    """
    rank = conformal_rank(coverage, len(true_probabilities))
    least = min(true_probabilities[rank], pmf.max())
    return [index for index in likeliest_first(pmf).tolist() if pmf[index] >= least]


def top_spreads(
    head: LaplaceHead, image: BackboneOutput, pmf: Floats, samples: int | None
) -> list[list[float]]:
    """Return the 5th and 95th percentiles of each top class's probability over the samples."""
    logits = sample_logits(*head.sampled_gaussian(image), head.noise(samples))
    (probabilities,) = logits.softmax(1).cpu().numpy()
    top = likeliest_first(pmf)[:TOP_CLASSES]
    spreads: list[list[float]] = np.quantile(probabilities[top], _SPREAD_QUANTILES, 1).T.tolist()
    return spreads
