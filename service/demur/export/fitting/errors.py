"""Fit a regression's dropout rate, and the variance of its errors, to unseen images."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demur.datasets.example import Example
from demur.datasets.regression_targets import target_of
from demur.export.fitting.dropout import best_rate, draw_examples, in_batches, thinned
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels
from demur.runtime.features import FeatureSet
from demur.runtime.mc_dropout import MCDropout
from demur.tasks.regression.network import DropoutNetwork
from demur.uncertainty.intervals import (
    RESIDUAL_LEVELS,
    ErrorVariance,
    fit_variance_weights,
    gaussian_nll,
    variance_terms,
)
from demur.uncertainty.variances import PredictiveMoments

_CLEAN_BATCHES = 32
_NOISY_BATCHES = 8
_PASS_SHARES = 8
"""Under noise, each image gets one of this many shares of ADF's passes."""

log = logging.getLogger("demur")


class Errors(NamedTuple):
    """How far off some answers were. Each tensor is [B, C, P], at some of the output's places."""

    errors: Tensor
    moments: PredictiveMoments

    def variance_weights(self) -> Tensor:
        """Return the weights of the variance's terms under which these errors are likeliest."""
        return fit_variance_weights(self.errors, variance_terms(self.moments))


@dataclass(frozen=True)
class ErrorMeter:
    """Runs a network as it is served, and compares its answers with the targets."""

    network: DropoutNetwork
    preprocessing: Preprocessing
    shape: list[int]

    @torch.inference_mode()
    def measure(self, examples: list[Example], rate: float | None = None) -> Errors:
        """Return the errors on some images, at another dropout rate if one is given."""
        return self._errors(examples, in_batches(examples, self.preprocessing), rate)

    @torch.inference_mode()
    def measure_with_noise(self, examples: list[Example], levels: Iterable[float]) -> list[Errors]:
        """Return the errors on some images, with each level of noise added to them.

        The answers are the served ones, and their variances are estimates of the served ones.
        """
        correction = self.network.correction
        assert correction is not None
        clean = list(in_batches(examples, self.preprocessing))
        measured = []
        for noise_std in levels:
            random = np.random.default_rng(0)
            noisy = [_with_noise(images, noise_std, random) for images in clean]
            errors, without_adf = self._errors(examples, noisy, None)
            moments = _estimate_adf(self.network.dropout, noisy, noise_std, without_adf)
            measured.append(Errors(errors, correction.apply(moments, noise_std)))
        return measured

    def at_rate(self, rate: float) -> "ErrorMeter":
        """Return the meter of the same network with another dropout rate."""
        dropout = self.network.dropout
        changed = replace(dropout, settings=replace(dropout.settings, rate=rate))
        return replace(self, network=replace(self.network, dropout=changed))

    def _errors(
        self, examples: list[Example], batches: Iterable[Pixels], rate: float | None
    ) -> Errors:
        remaining = iter(examples)
        errors = []
        moments = []
        for images in batches:
            batch = self.network.run(images, rate=rate).moments
            targets = np.array([target_of(next(remaining), self.shape) for _ in images])
            errors.append(thinned(batch.mean - batch.mean.new_tensor(targets).view_as(batch.mean)))
            moments.append([thinned(part) for part in batch])
        joined = [torch.cat(parts) for parts in zip(*moments, strict=True)]
        return Errors(torch.cat(errors), PredictiveMoments(*joined))


def fit_rate(meter: ErrorMeter, tuning: FeatureSet) -> float:
    """Return the dropout rate at which the model variance best follows the errors."""
    examples = draw_examples(tuning, meter.preprocessing, _CLEAN_BATCHES)

    def loss(rate: float) -> float:
        errors, moments = meter.measure(examples, rate=rate)
        # Only a constant is added, so that the model variance itself must do the rest.
        constant = fit_variance_weights(errors, torch.ones_like(errors)[None], given=moments.total)
        return gaussian_nll(errors, moments.total + constant.T).mean().item()

    return best_rate(loss)


def fit_error_variance(
    meter: ErrorMeter, tuning: FeatureSet, held_out: FeatureSet
) -> tuple[ErrorVariance, Tensor]:
    """Return the errors' variance at each noise level, and each output's mean squared error."""
    log.info("Fitting the residual variance")
    clean = meter.measure(draw_examples(tuning, meter.preprocessing, _CLEAN_BATCHES))
    weights = [clean.variance_weights()] * len(RESIDUAL_LEVELS)
    # Noise also shifts the mean, which no variance of ADF's covers.
    if meter.network.dropout.settings.adf:
        # No promise is made under noise, so these fits may use the held-out images too.
        unseen = FeatureSet.joined([tuning, held_out])
        examples = draw_examples(unseen, meter.preprocessing, _NOISY_BATCHES)
        noisy = meter.measure_with_noise(examples, RESIDUAL_LEVELS[1:])
        weights[1:] = [errors.variance_weights() for errors in noisy]
    return ErrorVariance(torch.stack(weights)), clean.errors.double().square().mean((0, 2))


def _estimate_adf(
    dropout: MCDropout, batches: list[Pixels], noise_std: float, without_adf: PredictiveMoments
) -> PredictiveMoments:
    """Estimate the variances under ADF from a few passes an image, since each pass is costly.

    The images share the passes out, so that no pass's own luck biases a fit. A few passes say
    little of one image's model variance, but together they say by how much ADF scales it.
    """
    images = np.concatenate(batches)
    masks = dropout.masks()
    count = min(_PASS_SHARES, len(images))
    shares = zip(np.array_split(images, count), np.array_split(masks, count), strict=True)
    data = []
    model = []
    for some_images, some_masks in shares:
        samples = dropout.run(some_images, noise_std, some_masks)
        assert samples.variances is not None
        data.append(thinned(samples.variances).mean(1))
        model.append(thinned(samples.means).var(1))

    with_adf = torch.cat(model).mean((0, 2))
    scale = with_adf / without_adf.model.mean((0, 2)).clamp(min=1e-30)
    return PredictiveMoments(without_adf.mean, torch.cat(data), without_adf.model * scale[:, None])


def _with_noise(images: Pixels, noise_std: float, random: np.random.Generator) -> Pixels:
    """Add Gaussian noise, and round and clip as a camera would."""
    noisy = random.normal(images, 255 * noise_std)
    return noisy.round().clip(0, 255).astype(np.uint8)
