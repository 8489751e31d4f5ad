"""A classifier's answers on a set of images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.datasets.ledger import Digests
from demur.runtime.devices import to_device
from demur.runtime.features import FeatureSet
from demur.tasks.classification.cascade import is_sure
from demur.tasks.classification.head import LaplaceHead
from demur.tasks.classification.laplace import LaplaceMethod, score_classes
from demur.tasks.classification.scores import ClassScores
from demur.uncertainty.decision import Floats, Mask, Thresholds, decide
from demur.uncertainty.ood.detector import OODDetector
from demur.uncertainty.risk_control import upper_bound

_VOTE_DRAWS = 100_000
"""Votes sample every class, so as a baseline for a large head they get fewer samples."""
_FEWEST_VOTES = 50


@dataclass(frozen=True)
class Scored(ClassScores):
    """The served scores of some images, with their labels and the baselines' scores."""

    thresholds: Thresholds
    examples: list[Example]
    digests: Digests
    labels: NDArray[np.intp]
    logits: NDArray[np.float32]
    votes: Floats
    """The PMF of `method=votes`."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of several sets, which have the same thresholds, as one."""
        arrays = parts[0]._arrays()
        for name in arrays:
            arrays[name] = np.concatenate([getattr(part, name) for part in parts])
        examples = [example for part in parts for example in part.examples]
        return replace(parts[0], examples=examples, **arrays)

    def rows(self, which: Mask) -> Self:
        """Select some images."""
        arrays = {name: rows[which] for name, rows in self._arrays().items()}
        examples = [self.examples[row] for row in np.flatnonzero(which)]
        return replace(self, examples=examples, **arrays)

    def select(self, examples: Sequence[Example]) -> Self:
        """Return those of these images that the set has, in their order."""
        places = {example: row for row, example in enumerate(self.examples)}
        chosen = [example for example in examples if example in places]
        rows = np.array([places[example] for example in chosen], np.intp)
        arrays = {name: column[rows] for name, column in self._arrays().items()}
        return replace(self, examples=chosen, **arrays)

    def after_first_stage(self, first: Self, passing_on: Thresholds) -> tuple[Self, Mask]:
        """Return a cascade's answers, where these are its large network's, and which it gave."""
        quick = first.rows(is_sure(first, passing_on)).select(self.examples)
        answered = set(quick.examples)
        passed_on = np.array([example not in answered for example in self.examples], bool)
        cascade = self.joined([self.rows(passed_on), quick]).select(self.examples)
        return cascade, passed_on

    def at(self, gamma: float) -> Self:
        """Return the same answers under another confidence threshold."""
        return replace(self, thresholds=self.thresholds._replace(confidence=gamma))

    @property
    def unfamiliar(self) -> Mask:
        return decide(self, self.thresholds).unfamiliar

    @property
    def flagged(self) -> Mask:
        return decide(self, self.thresholds).outlier

    @property
    def wrong(self) -> Mask:
        return np.asarray(self.pmf.argmax(1) != self.labels)

    @property
    def all_labelled(self) -> bool:
        """No bound rests on partial labels, since those may be of the easy images."""
        return bool(np.all(self.labels != UNLABELLED))

    @property
    def accepted_errors(self) -> Mask:
        """Whether each accepted, labelled answer is wrong."""
        return np.asarray(self.wrong[~self.flagged & (self.labels != UNLABELLED)])

    @property
    def error_bound(self) -> float | None:
        """On the error among accepted answers, if the images are independent and unseen."""
        errors = self.accepted_errors
        if errors.size == 0 or not self.all_labelled:
            return None
        return float(upper_bound(errors.sum(), errors.size))

    def __len__(self) -> int:
        return len(self.examples)

    def _arrays(self) -> dict[str, Any]:
        return {name: rows for name, rows in vars(self).items() if isinstance(rows, np.ndarray)}


@torch.inference_mode()
def score(
    head: LaplaceHead,
    detector: OODDetector,
    thresholds: Thresholds,
    classes: Classes,
    chunks: Iterable[FeatureSet],
) -> Scored:
    """Answer for a set of images as the default method does."""
    detector = to_device(detector, head.device)
    published = head.as_published()
    vote_samples = max(_FEWEST_VOTES, _VOTE_DRAWS // len(classes.names))
    vote_samples = min(vote_samples, head.sampling.samples)

    parts = []
    for chunk in chunks:
        output = chunk.output.to(head.device)
        served = score_classes(head, detector, output)
        part = Scored(
            ood_score=served.ood_score,
            familiarity=served.familiarity,
            pmf=served.pmf,
            thresholds=thresholds,
            examples=chunk.examples,
            digests=chunk.digests,
            labels=np.empty(len(chunk), np.intp),
            logits=head.posterior.logits(output.features).cpu().numpy(),
            votes=published.pmf(output, vote_samples).double().cpu().numpy(),
        )
        parts.append(part)
    scored = Scored.joined(parts)
    # One reading must fit all of the labels, so they are read together.
    return replace(scored, labels=classes.indices_of(scored.examples))


def score_by(method: LaplaceMethod, classes: Classes, chunks: Iterable[FeatureSet]) -> Scored:
    """Answer for a set of images by a bundle's own method, whose backbone gave `chunks`."""
    return score(method.head, method.detector, method.default_thresholds, classes, chunks)
