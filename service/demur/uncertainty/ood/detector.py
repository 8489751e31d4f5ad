"""The familiarity test: an out-of-distribution score, and its rank among familiar images'."""

from dataclasses import dataclass

import numpy as np

from demur.uncertainty.decision import Floats, Mask, Scores
from demur.uncertainty.ood.embedding import Activations
from demur.uncertainty.ood.gaussians import GaussianScore
from demur.uncertainty.ood.kernel import KernelScore

OODScore = KernelScore | GaussianScore


@dataclass(frozen=True)
class OODDetector:
    """A score, calibrated on the out-of-sample scores of familiar images."""

    score: OODScore
    calibration_scores: Floats
    """Ascending."""

    def test(self, images: Activations) -> Scores:
        """Return each image's score and familiarity."""
        ood_score = self.score(images).cpu().numpy().astype(np.float64)
        return Scores(ood_score, self.p_values(ood_score))

    def p_values(self, ood_score: Floats, among_them: Mask | None = None) -> Floats:
        """Return the familiarity of some scores. The arguments are those of `p_values`."""
        return p_values(self.calibration_scores, ood_score, among_them)


def p_values(
    calibration_scores: Floats, ood_score: Floats, among_them: Mask | None = None
) -> Floats:
    """Return (1 + the calibration scores that are at least as large) / (n + 1).

    Args:
        calibration_scores: Those of n familiar images, ascending.
        ood_score: Some images' scores.
        among_them: Which of these are calibration scores, and so must not count twice.
    """
    count = len(calibration_scores)
    ranks = count + 1 - calibration_scores.searchsorted(ood_score)
    if among_them is not None:
        ranks[among_them] -= 1
    return ranks / (count + 1)
