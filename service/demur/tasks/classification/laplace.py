"""The methods `calibrated` and `votes`: one run of the backbone, and samples of the logits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.images.sources import Pixels
from demur.runtime.backbone import Backbone, BackboneOutput
from demur.schema import Options
from demur.tasks.classification.details import leading_logits, prediction_set, top_spreads
from demur.tasks.classification.head import LaplaceHead
from demur.tasks.classification.scores import ClassScores, class_responses
from demur.tasks.protocol import Response
from demur.uncertainty.decision import Flags, Floats, Thresholds
from demur.uncertainty.ood.detector import OODDetector


def score_classes(
    head: LaplaceHead, detector: OODDetector, output: BackboneOutput, samples: int | None = None
) -> ClassScores:
    """Return the scores that are served. Export calibrates on these same ones."""
    return ClassScores.of(head.pmf(output, samples), detector.test(output))


def with_gamma(thresholds: Thresholds, options: Options) -> Thresholds:
    """Return the thresholds with the caller's own for the confidence, if there is one."""
    if options.gamma is None:
        return thresholds
    return thresholds._replace(confidence=options.gamma)


@dataclass(frozen=True)
class LaplaceMethod:
    """The `Method` of Malmström et al., tuned or as published according to its head."""

    backbone: Backbone
    head: LaplaceHead
    detector: OODDetector
    default_thresholds: Thresholds
    labels: list[str]
    true_probabilities: NDArray[np.float32]

    def run_network(self, images: Pixels, options: Options) -> BackboneOutput:
        return self.backbone.run(images)

    def score(self, outputs: BackboneOutput, options: Options) -> ClassScores:
        return score_classes(self.head, self.detector, outputs, options.samples)

    def thresholds(self, options: Options) -> Thresholds:
        return with_gamma(self.default_thresholds, options)

    def respond(
        self, outputs: BackboneOutput, scores: ClassScores, flags: Flags, options: Options
    ) -> list[Response]:
        responses = class_responses(scores, flags, self.labels)
        if options.logits or options.coverage or options.spread:
            # An image at a time, since the details can be large.
            for row in np.flatnonzero(scores.finite):
                image = outputs.rows(slice(row, row + 1))
                self._add_details(responses[row], image, scores.pmf[row], options)
        return responses

    def _add_details(
        self, response: Response, image: BackboneOutput, pmf: Floats, options: Options
    ) -> None:
        if options.logits:
            response["logits"] = leading_logits(self.head, image, self.labels)
        if options.coverage:
            members = prediction_set(pmf, options.coverage, self.true_probabilities)
            response["prediction_set"] = [self.labels[index] for index in members]
        if options.spread:
            spreads = top_spreads(self.head, image, pmf, options.samples)
            for candidate, spread in zip(response["top"], spreads, strict=True):
                candidate["spread"] = spread
