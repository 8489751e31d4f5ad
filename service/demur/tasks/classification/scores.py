"""A classifier's scores, and the responses that they become."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from demur.schema import TOP_CLASSES
from demur.tasks.flags import flag_responses
from demur.tasks.protocol import Response
from demur.uncertainty.decision import Flags, Floats, Mask, Scores


@dataclass(frozen=True)
class ClassScores(Scores):
    """A probability for each image and class, beside the familiarity test."""

    pmf: Floats

    @classmethod
    def of(cls, pmf: Tensor, test: Scores) -> Self:
        """Join a head's PMF and a detector's result."""
        return cls(test.ood_score, test.familiarity, pmf.cpu().numpy().astype(np.float64))

    @property
    def confidence(self) -> Floats:
        return np.asarray(self.pmf.max(1))

    @property
    def finite(self) -> Mask:
        return np.asarray(np.isfinite(self.pmf.sum(1) + self.ood_score))


def likeliest_first(pmf: Floats) -> np.ndarray:
    """Return the classes of each PMF from the likeliest down. The earlier class wins a tie."""
    return np.argsort(-pmf, axis=-1, kind="stable")


def class_responses(scores: ClassScores, flags: Flags, labels: list[str]) -> list[Response]:
    """Return the fields that every answer of a classifier has."""
    leaders = likeliest_first(scores.pmf)[:, :TOP_CLASSES]
    rows = zip(scores.pmf.tolist(), leaders.tolist(), flag_responses(scores, flags), strict=True)
    responses = []
    for pmf, top, flag in rows:
        best = top[0]
        response = {
            "class": labels[best],
            "class_index": best,
            "confidence": pmf[best],
            "pmf": pmf,
            "top": [{"class": labels[index], "probability": pmf[index]} for index in top],
            "outlier": flag["outlier"],
            "decision": None if flag["outlier"] else labels[best],
            "reasons": flag["reasons"],
            "familiarity": flag["familiarity"],
        }
        responses.append(response)
    return responses
