"""Run a network's T dropout passes, with or without input noise carried through it by ADF."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.images.sources import Pixels
from demur.runtime.backbone import BackboneOutput, Layout
from demur.runtime.devices import CPU
from demur.runtime.session import Session

PASSES = "demur/passes"
"""The output of the graph with dropout."""
MEAN = "demur/mean"
VARIANCE = "demur/variance"
"""The outputs of the graph with dropout and ADF."""

_VALUES_PER_RUN = 2**20
"""Of any one tensor. Larger ones fall out of the CPU's cache, and ADF reads each many times."""
_VALUES_PER_GPU_RUN = 2**22
_MAX_VALUES = 2**25
"""Beyond this an image's passes are split, at the cost of running the first layers again."""

Masks = NDArray[np.float32]
"""[T, channels]: what each pass multiplies the dropped layers' inputs by."""


@dataclass(frozen=True, kw_only=True)
class DropoutSettings:
    """MC dropout, and whether ADF can carry noise through it."""

    adf: bool
    rate: float = 0.05
    passes: int = 32
    seed: int = 0
    temperature: float = 1.0
    """Divides a classifier's logits for ADF."""
    layers: int
    """How many of the last layers have their input dropped."""
    channels: int
    """The width of a pass's mask."""
    largest: int
    """The most values that one pass has in any tensor."""


@dataclass(frozen=True)
class DropoutGraphs:
    """More nodes for a feature graph. Its bytes and then either of these are a whole ONNX model."""

    dropout: bytes
    adf: bytes | None = None


class DropoutSamples(NamedTuple):
    """T passes of B images, each with C outputs at P places."""

    backbone: BackboneOutput
    """Without dropout."""
    means: Tensor
    """[B, T, C, P]"""
    variances: Tensor | None
    """Of the same shape, as ADF gives them. Without noise there are none."""


@dataclass(frozen=True)
class MCDropout:
    """A feature graph with dropout. Each of its two forms is loaded when it is first needed."""

    graph: bytes
    additions: DropoutGraphs
    layout: Layout
    settings: DropoutSettings
    centred: bool = False
    """Whether each channel's mask has a mean of exactly 1 over the passes."""
    device: torch.device = CPU
    threads: int | None = None

    @property
    def batch_size(self) -> int:
        """How many images one run can hold."""
        return self._images_per_run(self.settings.passes)

    @cached_property
    def session(self) -> Session:
        """The graph with dropout alone."""
        return Session(self.graph + self.additions.dropout, self.device.index, self.threads)

    @cached_property
    def _adf_session(self) -> Session:
        assert self.additions.adf is not None
        return Session(self.graph + self.additions.adf, self.device.index, self.threads)

    def masks(self, passes: int | None = None, rate: float | None = None) -> Masks:
        """Return the masks for the settings, or for another number of passes or another rate."""
        settings = self.settings
        if rate is None:
            rate = settings.rate
        masks = dropout_masks(passes or settings.passes, settings.channels, rate, settings.seed)
        if self.centred:
            return np.asarray(masks / masks.mean(0).clip(min=1e-6))
        return masks

    def run(self, images: Pixels, noise_std: float, masks: Masks) -> DropoutSamples:
        """Run a pass of every image for each mask.

        Args:
            images: A batch of preprocessed images.
            noise_std: The noise in each pixel, where black to white is 1. Any calls for ADF.
            masks: What `masks` returns.
        """
        size = self._images_per_run(len(masks))
        starts = range(0, len(images), size)
        parts = [self._all_passes(images[at : at + size], noise_std, masks) for at in starts]
        backbone = BackboneOutput.joined([part.backbone for part in parts])
        return _joined(backbone, parts, axis=0)

    def _images_per_run(self, passes: int) -> int:
        values = _VALUES_PER_GPU_RUN if self.device.type == "cuda" else _VALUES_PER_RUN
        rows = values // self.settings.largest
        return max(1, rows // passes)

    def _all_passes(self, images: Pixels, noise_std: float, masks: Masks) -> DropoutSamples:
        passes_per_run = max(1, _MAX_VALUES // self.settings.largest)
        shares = np.array_split(masks, math.ceil(len(masks) / passes_per_run))
        parts = [self._one_run(images, noise_std, share) for share in shares]
        return _joined(parts[0].backbone, parts, axis=1)

    def _one_run(self, images: Pixels, noise_std: float, masks: Masks) -> DropoutSamples:
        session = self._adf_session if noise_std else self.session
        count = len(images)
        if session.fixed_batch:  # The graph cannot multiply its rows, so each pass is a whole run.
            images = np.tile(images, (len(masks), 1, 1, 1))
        inputs: list[NDArray[Any]] = [images, masks.repeat(count, 0)]
        if noise_std:
            inputs.append(np.full(len(images), (255 * noise_std) ** 2, np.float32))
        outputs = session.run(*inputs)

        def by_image(name: str) -> Tensor:
            values = torch.as_tensor(outputs[name], device=self.device)
            return values.reshape(len(masks), count, values.shape[1], -1).transpose(0, 1)

        backbone = self.layout.read(outputs, self.device).rows(slice(count))
        if noise_std:
            return DropoutSamples(backbone, by_image(MEAN), by_image(VARIANCE))
        return DropoutSamples(backbone, by_image(PASSES), None)


@lru_cache(maxsize=8)
def dropout_masks(passes: int, channels: int, rate: float, seed: int) -> Masks:
    """Return a mask for each pass. All images share it, so that no answer depends on its batch."""
    kept = np.random.RandomState(seed).random_sample((passes, channels)) >= rate
    return (kept / (1 - rate)).astype(np.float32)


def _joined(backbone: BackboneOutput, parts: list[DropoutSamples], axis: int) -> DropoutSamples:
    means = torch.cat([part.means for part in parts], axis)
    variances = [part.variances for part in parts if part.variances is not None]
    return DropoutSamples(backbone, means, torch.cat(variances, axis) if variances else None)
