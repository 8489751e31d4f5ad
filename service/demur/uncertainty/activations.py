"""What a network makes of B images."""

from typing import NamedTuple

from torch import Tensor


class Activations(NamedTuple):
    thumbnail: Tensor  # [B, channels, cells], from 0 to 255
    layers: Tensor  # [B, the pooled hidden taps and then the features, side by side]
    features: Tensor  # [B, D − 1]
    logits: Tensor  # [B, M]
    inner: list[Tensor]
    """For each further layer with a covariance, from the last back: its input [B, I − 1], then
    the slope of its activation function [B, H]."""
