"""One prediction from several views of one object, by one classifier or several."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from demur.errors import TooLargeError
from demur.images.sources import Pixels
from demur.runtime.backbone import BackboneOutput
from demur.schema import Options, View
from demur.tasks.classification.head import LogitGaussian
from demur.tasks.classification.scores import ClassScores, class_responses
from demur.tasks.classification.task import Classifier
from demur.tasks.protocol import Response, Task, not_finite_error
from demur.tasks.supported_options import invalid_option
from demur.uncertainty.decision import Flags, Mask, Scores, Thresholds, decide
from demur.uncertainty.laplace.fusion import pool_gaussians
from demur.uncertainty.laplace.predictive import mean_softmax

MAX_VIEWS = 32


@dataclass(frozen=True)
class Frames:
    """What one classifier's backbone made of the views. A frame that is sent twice runs once."""

    output: BackboneOutput
    """A row for each distinct frame."""
    rows: list[int]
    """Each view's row."""


@dataclass(frozen=True)
class Opinion:
    """One classifier's answer for each distinct frame alone."""

    classifier: Classifier
    frames: Frames
    scores: ClassScores
    unfamiliar: Mask

    def gaussian(self, used: Mask) -> LogitGaussian:
        """Return the Gaussian of some frames' mean logits, each weighted by its confidence.

        The views share the weights, so two of them have the covariance JᵢPJⱼᵀ. Logits are linear in
        the features, so one pass through the posterior with the mean features adds all of those up.
        """
        head = self.classifier.calibrated.head
        weights = self.scores.confidence * used
        shares = torch.as_tensor(weights / weights.sum(), dtype=torch.float32, device=head.device)
        mean_frame = self.frames.output.map(lambda rows: torch.tensordot(shares[None], rows, 1))
        return head.sampled_gaussian(mean_frame)

    def views(self, used: Mask) -> list[View]:
        """Return the answer's entry for each view."""
        labels = self.classifier.manifest.labels
        return [
            {
                "model": self.classifier.name,
                "class": labels[self.scores.pmf[row].argmax()],
                "confidence": float(self.scores.confidence[row]),
                "familiarity": float(self.scores.familiarity[row]),
                "used": bool(used[row]),
            }
            for row in self.frames.rows
        ]


@dataclass(frozen=True)
class FusedScores(ClassScores):
    """The one row of a fused answer, with the views that it was made of."""

    views: list[View]


class Fusion:
    """The `Method` that fuses. Every classifier sees every view.

    Args:
        tasks: The models. The first one's threshold decides what is `ambiguous`.
        views: How many views there are.
        options: The request's.

    Raises:
        DemurError: These models, views or options cannot be fused.
    """

    def __init__(self, tasks: Sequence[Task], views: int, options: Options) -> None:
        if views > MAX_VIEWS:
            raise TooLargeError(f"At most {MAX_VIEWS} views can be fused.", "too_many_files")
        if views == 0 or not tasks:
            raise invalid_option("Fusion takes at least one model and one view.")
        self._classifiers = [task for task in tasks if isinstance(task, Classifier)]
        if len(self._classifiers) < len(tasks):
            raise invalid_option("Only classifiers can be fused.")
        self._first = self._classifiers[0]
        labels = self._first.manifest.labels
        if any(classifier.manifest.labels != labels for classifier in self._classifiers):
            raise invalid_option("The models must have the same labels, in the same order.")
        if options != Options(gamma=options.gamma):
            raise invalid_option("Fusion takes no option but gamma.")

    def run_network(self, images: Sequence[Sequence[Pixels]], options: Options) -> list[Frames]:
        """Run each classifier's backbone on its own form of the views."""
        pairs = zip(self._classifiers, images, strict=True)
        return [_run_distinct(classifier, views) for classifier, views in pairs]

    def score(self, outputs: list[Frames], options: Options) -> FusedScores:
        """Pool the familiar views, or all of the views if none is familiar.

        Raises:
            UnprocessableError: A network's output for a view is not a number.
        """
        pairs = zip(self._classifiers, outputs, strict=True)
        opinions = [_opinion(classifier, frames) for classifier, frames in pairs]
        none_familiar = all(opinion.unfamiliar.all() for opinion in opinions)
        used = [~opinion.unfamiliar | none_familiar for opinion in opinions]

        # The same bundle under two names knows nothing new.
        gaussians = {}
        views = []
        for opinion, mask in zip(opinions, used, strict=True):
            views += opinion.views(mask)
            if mask.any():
                gaussians[opinion.classifier.manifest.version] = opinion.gaussian(mask)
        mean, root = pool_gaussians(list(gaussians.values()))
        pmf = mean_softmax(mean, root, self._first.calibrated.head.noise())
        fused = ClassScores.of(pmf, self._median_view(opinions))
        return FusedScores(fused.ood_score, fused.familiarity, fused.pmf, views)

    def thresholds(self, options: Options) -> Thresholds:
        return self._first.calibrated.thresholds(options)

    def respond(
        self, outputs: list[Frames], scores: FusedScores, flags: Flags, options: Options
    ) -> list[Response]:
        (response,) = class_responses(scores, flags, self._first.manifest.labels)
        response["views"] = scores.views
        return [response]

    def _median_view(self, opinions: list[Opinion]) -> Scores:
        """Return the test of the middle view, which is unfamiliar just if most of the views are.

        Among many views of a foreign object, one lucky one must not be enough.
        """
        distinct = {opinion.classifier.manifest.version: opinion for opinion in opinions}
        threshold = self._first.manifest.thresholds.familiarity
        tests: list[tuple[float, float]] = []
        for opinion in distinct.values():
            # Each model's own threshold is put where the first model's is.
            own_threshold = opinion.classifier.manifest.thresholds.familiarity
            familiarity = opinion.scores.familiarity
            if own_threshold != threshold:
                familiarity = np.minimum(familiarity / own_threshold * threshold, 1)
            tests += zip(familiarity, opinion.scores.ood_score, strict=True)
        middle_familiarity, middle_score = sorted(tests)[len(tests) // 2]
        return Scores(np.array([middle_score]), np.array([middle_familiarity]))


def _run_distinct(classifier: Classifier, views: Sequence[Pixels]) -> Frames:
    by_content = {view.tobytes(): view for view in views}
    contents = list(by_content)
    rows = [contents.index(view.tobytes()) for view in views]
    output = classifier.calibrated.run_network(np.array(list(by_content.values())), Options())
    return Frames(output, rows)


def _opinion(classifier: Classifier, frames: Frames) -> Opinion:
    method = classifier.calibrated
    scores = method.score(frames.output, Options())
    if not scores.finite.all():
        raise not_finite_error()
    flags = decide(scores, method.thresholds(Options()))
    return Opinion(classifier, frames, scores, flags.unfamiliar)
