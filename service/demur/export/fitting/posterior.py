"""Fit the Laplace posterior of a classifier's last layers. It needs no labels."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from demur.datasets.ledger import DataLedger, Role
from demur.errors import ModelError
from demur.runtime.backbone import Layout
from demur.runtime.devices import CPU, to_device
from demur.runtime.features import FeatureSet
from demur.system.spelling import option
from demur.uncertainty.laplace.covariance import CovarianceForm
from demur.uncertainty.laplace.curvature import Curvature
from demur.uncertainty.laplace.posterior import Posterior
from demur.uncertainty.laplace.predictive import MAX_CLASSES_SAMPLED

_QUICK_BLOCK_VALUES = 2**22
_MAX_VALUES = 2**26


class FittedPosterior(NamedTuple):
    """A posterior, and the images that went into it."""

    posterior: Posterior
    images: int
    ledger: DataLedger


def choose_covariance(layout: Layout, classes: int, form: CovarianceForm | None) -> CovarianceForm:
    """Return the form asked for, or else blocks while they are quick and Kronecker's beyond.

    Raises:
        ModelError: The form or the number of layers is too costly for this head.
    """
    inputs = layout.feature_width + 1
    values = {"blocks": classes * inputs**2, "full": (classes * inputs) ** 2, "kronecker": 0}
    if form is None:
        form = "blocks" if values["blocks"] <= _QUICK_BLOCK_VALUES else "kronecker"
    if values[form] > _MAX_VALUES:
        raise ModelError(
            f"With {classes:,} classes and {layout.feature_width:,} features, "
            f"{option('covariance', form)} would take {values[form] * 8 / 1e9:.1f} GB: "
            "leave the option out."
        )
    if (layout.inner_layers or form == "full") and classes > MAX_CLASSES_SAMPLED:
        raise ModelError(
            f"{option('layers')} and {option('covariance', 'full')} couple the logits, which is "
            f"too slow beyond {MAX_CLASSES_SAMPLED} classes: leave them out."
        )
    return form


def fit_posterior(
    curvature: Curvature, chunks: Iterable[FeatureSet], ledger: DataLedger, device: torch.device
) -> FittedPosterior:
    """Add some images to a curvature, and return the posterior that it then gives."""
    images = 0
    added = []
    for chunk in chunks:
        curvature.add(chunk.output.to(device))
        images += len(chunk)
        added.append(chunk.identities)
    posterior = to_device(curvature.posterior(), CPU, dtype=None)
    return FittedPosterior(posterior, images, ledger.record(Role.FITTING, *added))
