"""A classifier's answers on a set of images. Their size does not depend on the classes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.special import softmax

from demur.bundle.classification import ClassifierManifest
from demur.datasets.classes import Classes
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED
from demur.datasets.ledger import Digests
from demur.evaluation.guesses import Guesses, Rows
from demur.evaluation.metrics import Labels
from demur.runtime.devices import to_device
from demur.runtime.features import FeatureSet
from demur.tasks.classification.cascade import is_sure
from demur.tasks.classification.head import LaplaceHead
from demur.tasks.classification.laplace import LaplaceMethod, score_classes
from demur.uncertainty.decision import Floats, Mask, Scores, Thresholds, decide
from demur.uncertainty.ood.detector import OODDetector
from demur.uncertainty.risk_control import upper_bound

_VOTE_DRAWS = 100_000
"""Votes sample every class, so as a baseline for a large head they get fewer samples."""
_FEWEST_VOTES = 50


@dataclass(frozen=True)
class Scored(Scores):
    """The served scores of some images, with their labels and the baselines' guesses."""

    thresholds: Thresholds
    examples: list[Example]
    digests: Digests
    labels: Labels
    served: Guesses
    """Those of the default method."""
    votes: Guesses
    softmax: Guesses
    """Those of the network alone."""
    scaled_softmax: Guesses

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of several sets, which have the same thresholds, as one."""
        return cls(
            ood_score=np.concatenate([part.ood_score for part in parts]),
            familiarity=np.concatenate([part.familiarity for part in parts]),
            thresholds=parts[0].thresholds,
            examples=[example for part in parts for example in part.examples],
            digests=np.concatenate([part.digests for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            served=Guesses.joined([part.served for part in parts]),
            votes=Guesses.joined([part.votes for part in parts]),
            softmax=Guesses.joined([part.softmax for part in parts]),
            scaled_softmax=Guesses.joined([part.scaled_softmax for part in parts]),
        )

    def rows(self, which: Rows) -> Self:
        """Select some images."""
        rows = np.arange(len(self))[which]
        return type(self)(
            ood_score=self.ood_score[rows],
            familiarity=self.familiarity[rows],
            thresholds=self.thresholds,
            examples=[self.examples[row] for row in rows],
            digests=self.digests[rows],
            labels=self.labels[rows],
            served=self.served.rows(rows),
            votes=self.votes.rows(rows),
            softmax=self.softmax.rows(rows),
            scaled_softmax=self.scaled_softmax.rows(rows),
        )

    def select(self, examples: Sequence[Example]) -> Self:
        """Return those of these images that the set has, in their order."""
        places = {example: row for row, example in enumerate(self.examples)}
        rows = [places[example] for example in examples if example in places]
        return self.rows(np.array(rows, np.intp))

    def after_first_stage(self, first: Self, passing_on: Thresholds) -> tuple[Self, Mask]:
        """Return a cascade's answers, where these are its large network's, and which it gave."""
        quick = first.rows(is_sure(first, passing_on)).select(self.examples)
        answered = set(quick.examples)
        passed_on = np.array([example not in answered for example in self.examples], bool)
        answers = self.joined([self.rows(passed_on), quick]).select(self.examples)
        # The baselines stay the large network's, which alone serves `method=votes`.
        cascade = replace(
            self,
            ood_score=answers.ood_score,
            familiarity=answers.familiarity,
            served=answers.served,
        )
        return cascade, passed_on

    def at(self, gamma: float) -> Self:
        """Return the same answers under another confidence threshold."""
        return replace(self, thresholds=self.thresholds._replace(confidence=gamma))

    @property
    def confidence(self) -> Floats:
        return self.served.confidence

    @property
    def finite(self) -> Mask:
        return np.isfinite(self.confidence + self.ood_score)

    @property
    def unfamiliar(self) -> Mask:
        return decide(self, self.thresholds).unfamiliar

    @property
    def flagged(self) -> Mask:
        return decide(self, self.thresholds).outlier

    @property
    def wrong(self) -> Mask:
        return np.asarray(self.served.best != self.labels)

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


@dataclass(frozen=True)
class Scorer:
    """Answers for sets of images as the default method does, and as each baseline does."""

    head: LaplaceHead
    detector: OODDetector
    thresholds: Thresholds
    classes: Classes
    softmax_temperature: float

    @classmethod
    def of(cls, method: LaplaceMethod, manifest: ClassifierManifest) -> Self:
        """Return the scorer of a bundle's own method."""
        return cls(
            head=method.head,
            detector=method.detector,
            thresholds=method.default_thresholds,
            classes=manifest.classes,
            softmax_temperature=manifest.calibration.softmax_temperature,
        )

    def score(self, images: FeatureSet) -> Scored:
        """Answer for a set whose features are at hand."""
        return self.score_stream(images.examples, images.chunks())

    def score_stream(self, examples: Sequence[Example], chunks: Iterable[FeatureSet]) -> Scored:
        """Answer for a set whose features come in chunks, which may lack some of its images."""
        # One reading must fit all of the labels, so they are read together.
        labels = dict(zip(examples, self.classes.indices_of(examples), strict=True))
        return Scored.joined(list(self._parts(labels, chunks)))

    @torch.inference_mode()
    def _parts(self, known: dict[Example, int], chunks: Iterable[FeatureSet]) -> Iterator[Scored]:
        head = self.head
        detector = to_device(self.detector, head.device)
        published = head.as_published()
        vote_samples = max(_FEWEST_VOTES, _VOTE_DRAWS // len(self.classes.names))
        vote_samples = min(vote_samples, head.sampling.samples)

        for chunk in chunks:
            output = chunk.output.to(head.device)
            labels = np.array([known[example] for example in chunk.examples], np.intp)
            served = score_classes(head, detector, output)
            votes = published.pmf(output, vote_samples).cpu().numpy()
            logits = head.posterior.logits(output.features).double().cpu().numpy()
            scaled_logits = logits / self.softmax_temperature
            yield Scored(
                ood_score=served.ood_score,
                familiarity=served.familiarity,
                thresholds=self.thresholds,
                examples=chunk.examples,
                digests=chunk.digests,
                labels=labels,
                served=Guesses.of(served.pmf, labels),
                votes=Guesses.of(votes, labels),
                softmax=Guesses.of(softmax(logits, axis=1), labels),
                scaled_softmax=Guesses.of(softmax(scaled_logits, axis=1), labels),
            )
