"""Fit the score that says how strange an image looks, and gather the scores that calibrate it."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from demur.datasets.example import Example
from demur.datasets.ledger import Digests, Identities, group_digests, one_per_group
from demur.datasets.splits import in_lone_classes
from demur.errors import DataError
from demur.export.fitting.splits import FittingImages
from demur.images.sources import Pixels
from demur.images.stand_ins import self_test_images, stand_ins
from demur.runtime.backbone import BackboneOutput
from demur.runtime.devices import CPU, to_device
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.screening import group_near_duplicates
from demur.system.spelling import option
from demur.uncertainty.decision import Floats, Mask
from demur.uncertainty.ood.detector import OODScore
from demur.uncertainty.ood.fitting import FamiliarImages, add_foreign, fit_kernel_score
from demur.uncertainty.ood.kernel import KernelScore
from demur.uncertainty.optimisation import cluster

_ALTERED_IMAGES = 300
_TEMPLATES = 100
"""How many of the user's images lend generated ones their size, ink and paper."""
_MAX_FOREIGN_IMAGES = 2000

log = logging.getLogger("demur")


@dataclass(frozen=True)
class OODScores:
    """Some images, and the score of each by a fit that never saw it."""

    examples: list[Example]
    digests: Digests
    scores: Floats

    @classmethod
    def none(cls) -> Self:
        """Return the scores of no image."""
        return cls([], np.empty(0, np.uint32), np.empty(0))

    def rows(self, which: Mask) -> Self:
        """Select some images."""
        examples = [self.examples[row] for row in np.flatnonzero(which)]
        return type(self)(examples, self.digests[which], self.scores[which])

    def followed_by(self, others: Self) -> Self:
        """Return these images' scores, and then others'."""
        digests = np.concatenate([self.digests, others.digests])
        scores = np.concatenate([self.scores, others.scores])
        return type(self)(self.examples + others.examples, digests, scores)

    def of(self, examples: Sequence[Example]) -> Floats:
        """Return the scores of some of the images."""
        rows = {example: row for row, example in enumerate(self.examples)}
        return self.scores[[rows[example] for example in examples]]

    def __len__(self) -> int:
        return len(self.examples)


@dataclass(frozen=True)
class FittedFlag:
    """A score, and what it makes of images that it never saw."""

    score: OODScore
    strays: int
    """How many were kept out of the fit."""
    leave_out: OODScores
    """Of the fitting images, if those can calibrate."""
    generated: Floats
    """The scores of generated pictures, of kinds that were not fitted."""
    foreign: Floats
    """The leave-out scores of the user's foreign examples."""
    taught: Identities
    """Those examples, with their near-duplicates."""


@torch.inference_mode()
def fit_flag(
    images: FittingImages,
    foreign: list[Example],
    extractor: FeatureExtractor,
    earlier: OODScore | None = None,
) -> FittedFlag:
    """Learn what is familiar from the user's images, and what is not from generated ones.

    Args:
        images: The familiar images. Their labels, if they have any, are used too.
        foreign: Any real examples of what must be flagged.
        extractor: The backbone.
        earlier: A score of the same backbone, whose real foreign examples are to be kept.
    """
    sample = images.sample
    tiny = extractor.preprocessing.tiny
    copies = extractor.extract_augmented(sample.rows(slice(_ALTERED_IMAGES)), "Altered copies")
    # The score takes the copies to be of its first images.
    sample = FeatureSet.joined([sample.select(copies.examples), sample.without(copies.examples)])
    familiar = FamiliarImages(sample.output, _groups(sample), _classes(sample), copies.output)

    def draw() -> Iterable[Pixels]:
        return stand_ins(_templates(sample, extractor), tiny)

    generated = extractor.extract_generated(draw, "Stand-ins")

    kept = earlier if isinstance(earlier, KernelScore) else None
    real, taught = _extract_foreign(foreign, sample, extractor)
    fitted = fit_kernel_score(familiar, generated, real, kept, tiny, score_all=images.unseen)

    leave_out = OODScores.none()
    if images.unseen:
        own = OODScores(sample.examples, sample.digests, fitted.familiar.double().numpy())
        strays = images.screened.rows(images.screened.among(images.strays))
        own = own.rows(~sample.among(in_lone_classes(images.screened.examples)))
        leave_out = own.followed_by(score_images(fitted.score, strays))
    return FittedFlag(
        score=fitted.score,
        strays=images.stray_count,
        leave_out=leave_out,
        generated=_self_test(fitted.score, extractor),
        foreign=fitted.foreign.double().numpy(),
        taught=taught,
    )


@torch.inference_mode()
def refit_flag(
    score: OODScore,
    strays: int,
    familiar: FeatureSet,
    foreign: list[Example],
    extractor: FeatureExtractor,
) -> FittedFlag:
    """Return a bundle's score, with more real foreign examples if there are any.

    Args:
        score: The bundle's.
        strays: How many were kept out of it.
        familiar: The images that will calibrate it. They are not fitted.
        foreign: The new examples.
        extractor: The backbone.
    """
    foreign_scores = np.empty(0)
    real, taught = _extract_foreign(foreign, familiar, extractor)
    if real is not None and isinstance(score, KernelScore):
        fitted = add_foreign(score, real)
        score = fitted.score
        foreign_scores = fitted.foreign.double().numpy()
    elif real is not None:
        taught = Identities.none()
        log.warning(
            "This bundle's flag is from demur 0.1.0, and cannot learn from the %d foreign images. "
            "Export it again to use them.",
            len(foreign),
        )
    generated = _self_test(score, extractor)
    return FittedFlag(score, strays, OODScores.none(), generated, foreign_scores, taught)


@torch.inference_mode()
def score_images(score: OODScore, images: FeatureSet) -> OODScores:
    """Return the scores of images that a score never saw, as they would be served."""
    served = to_device(score, CPU)
    parts = [served(chunk.output).double().numpy() for chunk in images.chunks()]
    return OODScores(images.examples, images.digests, np.concatenate([np.empty(0), *parts]))


def _groups(images: FeatureSet) -> Tensor:
    return torch.from_numpy(group_digests(images).astype(np.int64))


def _classes(images: FeatureSet) -> Tensor:
    """Return the labels as numbers. Without labels, clusters of the features stand in."""
    labels = [example.label or "" for example in images.examples]
    names, classes = np.unique(labels, return_inverse=True)
    if len(names) == 1:
        return cluster(images.output.features)
    return torch.from_numpy(classes)


def _templates(images: FeatureSet, extractor: FeatureExtractor) -> list[Pixels]:
    """Return the first frames of some images, as the network reads them."""
    preprocessing = extractor.preprocessing
    examples = images.shuffled().examples[:_TEMPLATES]
    frames = [preprocessing.pixels(example.source) for example in examples]
    _, _, channels = preprocessing.frame_shape
    return [pixels[..., :channels] for pixels in frames]


def _extract_foreign(
    examples: list[Example], familiar: FeatureSet, extractor: FeatureExtractor
) -> tuple[BackboneOutput | None, Identities]:
    """Return the outputs for one image of each group, and which images were read.

    Near-duplicates would vouch for each other in the test.
    """
    if not examples:
        return None, Identities.none()
    step = max(1, len(examples) // _MAX_FOREIGN_IMAGES)
    images = extractor.extract(examples[::step], "Foreign images")
    both = images.rows(np.isin(images.digests, familiar.digests)).examples
    if both:
        raise DataError(
            f"{len(both):,} of the foreign images are among the familiar ones too, such as "
            f"{both[0].name}: keep each in one set, or leave it out with {option('exclude')}."
        )
    grouped = group_near_duplicates(images, extractor.preprocessing)
    return one_per_group(grouped).shuffled().output, images.identities


def _self_test(score: OODScore, extractor: FeatureExtractor) -> Floats:
    draw = partial(self_test_images, extractor.preprocessing.frame_shape)
    output = extractor.extract_generated(draw, "Testing the flag")
    return to_device(score, CPU)(output).double().numpy()
