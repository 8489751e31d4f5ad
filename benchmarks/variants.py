"""Compare the sources of variance in a regression bundle, on images with noise added."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import demur
from demur.datasets.example import Example
from demur.datasets.regression_targets import target_of
from demur.predictor import Decoded, Predictor
from demur.schema import Options
from demur.uncertainty.intervals import (
    fit_variance_weights,
    gaussian_nll,
    variance_terms,
    weighted_variance,
)
from demur.uncertainty.variances import PredictiveMoments


class Run(NamedTuple):
    """Each is [images, outputs, places]."""

    truth: Tensor
    mean: Tensor
    total: Tensor
    calibrated: Tensor
    reach: Tensor

    @property
    def errors(self) -> Tensor:
        return self.mean - self.truth

    @property
    def terms(self) -> Tensor:
        """The constant, and the total variance."""
        moments = PredictiveMoments(self.mean, data=torch.zeros_like(self.total), model=self.total)
        return variance_terms(moments)[:2]

    def rows(self, which: Tensor) -> "Run":
        return Run(*(part[which] for part in self))

    def nll(self, variance: Tensor) -> float:
        return gaussian_nll(self.errors, variance).mean().item()


class Variants:
    def __init__(self, path: Path) -> None:
        bundle = demur.read_bundle(path)
        no_dropout = replace(bundle.manifest.dropout, rate=0)
        manifest = bundle.manifest.model_copy(update={"dropout": no_dropout})
        self.served = Predictor(bundle)
        self._undropped = Predictor(replace(bundle, manifest=manifest))

    def runs(self, examples: list[Example], noise: float, seed: int) -> dict[str, Run]:
        """All see the same noisy pixels, rounded and clipped as a camera's would be."""
        manifest = self.served.manifest
        clean = np.array([manifest.input.pixels(example.source) for example in examples])
        noisy = np.random.default_rng(seed).normal(clean, 255 * noise).round().clip(0, 255)
        batch = [Decoded(image) for image in noisy.astype(np.uint8)]
        truth = np.array([target_of(example, manifest.regression.shape) for example in examples])

        def run(predictor: Predictor, noise_std: float) -> Run:
            answers = predictor.predict_decoded(batch, Options(noise_std=noise_std))
            columns = [
                (
                    a["mean"],
                    *map(a["variance"].get, ("total", "calibrated")),
                    a["interval"]["upper"],
                )
                for a in answers
            ]
            mean, total, calibrated, upper = np.array(columns).swapaxes(0, 1)
            parts = truth, mean, total, calibrated, upper - mean
            return Run(*(torch.tensor(x).view(*x.shape[:2], -1) for x in parts))

        plain = run(self._undropped, 0)
        return {
            "constant": plain._replace(total=torch.zeros_like(plain.total)),
            "ADF alone": run(self._undropped, noise),
            "dropout alone": run(self.served, 0),
            "both": run(self.served, noise),
        }


def likelihoods(calibration: dict[str, Run], test: dict[str, Run]) -> dict[str, float]:
    """Each variant's variance, with a scale and a constant fitted on images as noisy."""
    losses = {}
    for name, run in test.items():
        known = calibration[name]
        # Of a variance of zero, this leaves the constant alone.
        weights = fit_variance_weights(known.errors, known.terms)
        losses[name] = run.nll(weighted_variance(weights, run.terms))
    both = test["both"]
    return losses | {
        "as served": both.nll(both.calibrated),
        "total only": both.nll(both.total),
    }
