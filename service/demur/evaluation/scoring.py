"""A bundle's answers on a set of images."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from demur.classifier import Classifier, Verdicts, activations
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.runtime.features import Digests, FeatureSet
from demur.schema import Options
from demur.uncertainty.risk_control import upper_bound

_VOTE_DRAWS, _FEWEST_VOTES = 100_000, 50
"""Votes sample every class, so as a baseline for a large head they get fewer samples."""


@dataclass(frozen=True)
class Scored(Verdicts):
    examples: list[Example]
    digests: Digests
    labels: NDArray[np.intp]
    logits: NDArray[np.float32]
    votes: NDArray[np.float64]
    """The PMF of `method=votes`."""

    def rows(self, mask: NDArray[np.bool_]) -> Self:
        arrays = {name: rows[mask] for name, rows in vars(self).items() if name != "examples"}
        return replace(self, examples=[self.examples[r] for r in np.flatnonzero(mask)], **arrays)

    @property
    def flagged(self) -> NDArray[np.bool_]:
        return self.ambiguous | self.unfamiliar

    @property
    def wrong(self) -> NDArray[np.bool_]:
        return np.asarray(self.pmf.argmax(1) != self.labels)

    @property
    def all_labelled(self) -> bool:
        """No bound rests on partial labels, since those may be of the easy images."""
        return bool(np.all(self.labels != UNLABELLED))

    @property
    def accepted_errors(self) -> NDArray[np.bool_]:
        """Whether each accepted, labelled answer is wrong."""
        return np.asarray(self.wrong[~self.flagged & (self.labels != UNLABELLED)])

    @property
    def error_bound(self) -> float | None:
        """Valid if the images are independent, and played no part in making the bundle."""
        errors = self.accepted_errors
        return (
            float(upper_bound(errors.sum(), errors.size))
            if errors.size and self.all_labelled
            else None
        )

    def at(self, threshold: float) -> Self:
        return replace(self, ambiguous=self.pmf.max(1) < threshold)

    def __len__(self) -> int:
        return len(self.examples)


def score(classifier: Classifier, chunks: Iterable[FeatureSet]) -> Scored:
    examples: list[Example] = []
    parts: list[dict[str, Any]] = []
    samples = max(_FEWEST_VOTES, _VOTE_DRAWS // len(classifier.manifest.labels))
    votes = Options(method="votes", samples=min(samples, classifier.manifest.sampling.samples))
    for chunk in chunks:
        examples += chunk.examples
        others = {
            "digests": chunk.digests,
            "logits": activations(chunk.outputs, classifier.weights).logits.cpu().numpy(),
            "votes": classifier.judge(chunk.outputs, votes).pmf,
        }
        parts.append(vars(classifier.judge(chunk.outputs, Options())) | others)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    labels = classifier.manifest.classes.numbers(examples)
    return Scored(examples=examples, labels=labels, **columns)
