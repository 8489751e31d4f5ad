"""The methods `dropout` and `adf`: T passes through the last layers, each with its own mask."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from demur.images.sources import Pixels
from demur.runtime.mc_dropout import DropoutSamples, MCDropout
from demur.schema import Options
from demur.tasks.classification.head import LaplaceHead, pass_logits
from demur.tasks.classification.laplace import with_gamma
from demur.tasks.classification.scores import ClassScores, class_responses
from demur.tasks.protocol import Response
from demur.tasks.supported_options import noise_std
from demur.uncertainty.decision import Flags, Mask, Thresholds
from demur.uncertainty.ood.detector import OODDetector
from demur.uncertainty.variances import ADFCorrection, PredictiveMoments


@dataclass(frozen=True)
class DropoutScores(ClassScores):
    """A classifier's scores, with the variance of each logit."""

    variances: dict[str, np.ndarray]
    """`data`, `model` and `total`, each [B, M]."""

    @property
    def finite(self) -> Mask:
        return np.asarray(super().finite & np.isfinite(self.variances["total"]).all(1))


@dataclass(frozen=True)
class DropoutMethod:
    """MC dropout as a `Method`: each pass votes for its largest logit."""

    dropout: MCDropout
    head: LaplaceHead
    detector: OODDetector
    correction: ADFCorrection | None
    default_thresholds: Thresholds
    labels: list[str]

    def run_network(self, images: Pixels, options: Options) -> DropoutSamples:
        return self.dropout.run(images, noise_std(options), self.dropout.masks(options.passes))

    def score(self, outputs: DropoutSamples, options: Options) -> DropoutScores:
        logits = pass_logits(outputs, self.head.posterior.weights[0])
        moments = PredictiveMoments.from_passes(logits.means, logits.variances)
        noise = noise_std(options)
        if noise and options.corrected and self.correction is not None:
            moments = self.correction.apply(moments, noise)

        pmf = self.pmf(logits.means.squeeze(3), moments.data.squeeze(2), options)
        scores = ClassScores.of(pmf, self.detector.test(outputs.backbone))
        variances = {
            name: variance.squeeze(2).cpu().numpy() for name, variance in moments.variances.items()
        }
        return DropoutScores(scores.ood_score, scores.familiarity, scores.pmf, variances)

    def pmf(self, logits: Tensor, data_variance: Tensor, options: Options) -> Tensor:
        """Return the share of the passes [B, T, M] that each class wins (Malmström's eq. 21)."""
        winners = logits - logits.amax(2, keepdim=True) == 0
        votes = winners.sum(1).double()
        return votes / votes.sum(1, keepdim=True)

    def thresholds(self, options: Options) -> Thresholds:
        return with_gamma(self.default_thresholds, options)

    def respond(
        self, outputs: DropoutSamples, scores: DropoutScores, flags: Flags, options: Options
    ) -> list[Response]:
        responses = class_responses(scores, flags, self.labels)
        for row, response in enumerate(responses):
            variances = scores.variances.items()
            response["variance"] = {name: values[row].tolist() for name, values in variances}
        return responses


class ADFMethod(DropoutMethod):
    """The `Method` of Loquercio et al.: each pass is a Gaussian, from the noise in the image."""

    def pmf(self, logits: Tensor, data_variance: Tensor, options: Options) -> Tensor:
        """Return the mean softmax over K samples, which take the T passes in turn."""
        _, passes, classes = logits.shape
        samples_per_pass = math.ceil((options.samples or self.head.sampling.samples) / passes)
        noise = self.head.noise(passes * samples_per_pass).view(classes, passes, samples_per_pass)

        temperature = self.dropout.settings.temperature
        pmfs = []
        for means, std in zip(
            logits / temperature, data_variance.sqrt() / temperature, strict=True
        ):
            samples = means.T[..., None] + std[:, None, None] * noise
            pmfs.append(samples.softmax(0).mean((1, 2)))
        return torch.stack(pmfs)
