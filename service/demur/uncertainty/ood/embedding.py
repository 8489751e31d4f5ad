"""An image as one unit vector: its taps side by side, each scaled to its share of the length."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

_DEEP_TAPS = 3


class Activations(Protocol):
    """What an out-of-distribution score reads of B images."""

    @property
    def thumbnail(self) -> Tensor:
        """[B, channels, cells], from 0 to 255."""

    @property
    def taps(self) -> Tensor:
        """[B, W]: the pooled hidden layers and then the features, side by side."""

    @property
    def tap_widths(self) -> tuple[int, ...]:
        """How many values each of those has."""


@dataclass(frozen=True)
class Embedding:
    """Which taps count, and how much."""

    widths: Tensor  # [T]: of the last T among the thumbnail, the hidden taps and the features
    shares: Tensor  # [T]: each one's part of the squared length

    @classmethod
    def choose(cls, images: Activations, tiny: bool) -> Self:
        """Choose for a network of tiny images, or for one of photos.

        A small network's features know little but its classes, so there every tap counts. A large
        one's shallow layers react to changes that mean nothing.
        """
        if tiny:
            widths = [images.thumbnail[0].numel(), *images.tap_widths]
            shares = torch.ones(len(widths))
        else:
            widths = list(images.tap_widths[-_DEEP_TAPS:])
            shares = torch.ones(len(widths))
            shares[-1] = max(1, len(widths) - 1)  # The features count as much as the rest.
        return cls(torch.tensor(widths), shares / shares.sum())

    def __call__(self, images: Activations) -> Tensor:
        """Return the unit vectors, [B, W]."""
        width = len(self._membership)
        values = images.taps
        if width > values.shape[1]:
            cells = images.thumbnail.flatten(1)
            above_black = cells - cells.amin(1, keepdim=True)
            values = torch.cat([above_black, values], 1)
        values = values[:, -width:]
        squared_lengths = values.square() @ self._membership
        scales = (self.shares / (squared_lengths + 1e-24)).sqrt()
        # A tap that is all zeros, as a black frame's thumbnail is, leaves its share to the others.
        return normalize(values * (scales @ self._membership.T))

    @cached_property
    def _membership(self) -> Tensor:
        """A matrix [W, T] that is 1 where a value belongs to a tap, and 0 elsewhere."""
        return one_hot(torch.repeat_interleave(self.widths)).to(self.shares)
