"""Fit a new last layer to the user's labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from demur.datasets.classes import Classes
from demur.errors import DataError
from demur.runtime.features import FeatureSet
from demur.system.spelling import option
from demur.uncertainty.optimisation import fit_linear_head


def fit_head(chunks: Sequence[FeatureSet], classes: Classes, device: torch.device) -> Tensor:
    """Return the weights for some labelled images, with the bias as their last column."""
    features = torch.cat([chunk.output.features for chunk in chunks])
    return fit_linear_head(
        features.to(device), _labels(chunks, classes).to(device), len(classes.names)
    )


def check_learnable(chunks: Sequence[FeatureSet], classes: Classes) -> None:
    """Raise DataError unless these images show every class."""
    check_every_class_present(classes, set(_labels(chunks, classes).tolist()))


def check_every_class_present(classes: Classes, present: set[int]) -> None:
    """Raise DataError if a new head would have to learn a class from no image."""
    for index, name in enumerate(classes.names):
        if index not in present:
            raise DataError(
                f"{option('new_head')} has too few images of {name!r} to learn it: give more in "
                f"{option('data')}, or leave that class out."
            )


def _labels(chunks: Sequence[FeatureSet], classes: Classes) -> Tensor:
    examples = [example for chunk in chunks for example in chunk.examples]
    return torch.from_numpy(classes.indices_of(examples))
