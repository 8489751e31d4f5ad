"""Fit a new last layer to the user's labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from demur.datasets.labels import UNLABELLED, Classes
from demur.errors import DataError
from demur.runtime.features import FeatureSet
from demur.system.spelling import option
from demur.uncertainty.optimisation import fit_linear_head


def fit_head(chunks: Sequence[FeatureSet], classes: Classes, device: torch.device) -> Tensor:
    """Return the weights, with the bias as their last column.

    Raises:
        DataError: A class has no image.
    """
    features = torch.cat([chunk.output.features for chunk in chunks])
    examples = [example for chunk in chunks for example in chunk.examples]
    labels = torch.from_numpy(classes.indices_of(examples))
    check_every_class_present(classes, set(labels.tolist()))
    labelled = labels != UNLABELLED
    return fit_linear_head(
        features[labelled].to(device), labels[labelled].to(device), len(classes.names)
    )


def check_every_class_present(classes: Classes, present: set[int]) -> None:
    """Raise DataError if a new head would have to learn a class from no image."""
    for index, name in enumerate(classes.names):
        if index not in present:
            raise DataError(f"{option('new_head')} has too few images of {name!r} to learn it.")
