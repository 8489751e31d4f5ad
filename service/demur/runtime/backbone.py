"""The backbone: a network without its last layer, from pixels to what the mathematics reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.errors import ModelError
from demur.images.sources import Pixels
from demur.images.stand_ins import stand_ins
from demur.runtime.devices import CPU
from demur.runtime.engine import DEFAULT_ENGINE, Engine
from demur.runtime.openvino import OpenVINOSession
from demur.runtime.session import CUDA_PROVIDER, BaseSession, Session
from demur.system.spelling import option
from demur.uncertainty.laplace.posterior import InnerActivation

THUMBNAIL = "demur/thumbnail"
TAPS = "demur/features"
OUTPUT = "demur/output"
"""The network's own answer, which only a regression's graph has."""

_TRIAL_IMAGES = 6


@dataclass(frozen=True)
class InnerOutputs:
    """The names of the two outputs that an uncertain layer before the last adds to a graph."""

    inputs: str
    slopes: str


@dataclass(frozen=True)
class Layout:
    """How to read a backbone's outputs."""

    tap_widths: tuple[int, ...]
    """Of the pooled hidden layers from shallow to deep, and last of the features."""
    inner_layers: tuple[InnerOutputs, ...] = ()
    """From the last layer back."""

    @property
    def feature_width(self) -> int:
        """The length of the vector that the last layer reads."""
        return self.tap_widths[-1]

    @property
    def output_names(self) -> list[str]:
        """The outputs that `read` needs."""
        names = [THUMBNAIL, TAPS]
        for layer in self.inner_layers:
            names += [layer.inputs, layer.slopes]
        return names

    def read(
        self, outputs: Mapping[str, NDArray[Any] | Tensor], device: torch.device = CPU
    ) -> "BackboneOutput":
        """Return a graph's named outputs as tensors on a device."""

        def tensor(name: str) -> Tensor:
            return torch.as_tensor(outputs[name], device=device)

        inner = [
            InnerActivation(tensor(layer.inputs), tensor(layer.slopes))
            for layer in self.inner_layers
        ]
        return BackboneOutput(tensor(THUMBNAIL), tensor(TAPS), self.tap_widths, inner)

    def by_name(self, output: "BackboneOutput") -> dict[str, Tensor]:
        """Return the named outputs that `read` would make this of."""
        tensors = {THUMBNAIL: output.thumbnail, TAPS: output.taps}
        for names, layer in zip(self.inner_layers, output.inner, strict=True):
            tensors[names.inputs] = layer.inputs
            tensors[names.slopes] = layer.slopes
        return tensors


@dataclass(frozen=True)
class BackboneOutput:
    """What a backbone makes of B images."""

    thumbnail: Tensor
    """[B, channels, cells], from 0 to 255."""
    taps: Tensor
    """[B, W]: the pooled hidden layers and then the features, side by side."""
    tap_widths: tuple[int, ...]
    inner: list[InnerActivation]
    """For each uncertain layer before the last, from the last back."""

    @property
    def features(self) -> Tensor:
        """What the last layer reads, [B, D − 1]."""
        return self.taps[:, -self.tap_widths[-1] :]

    @property
    def each_tap(self) -> tuple[Tensor, ...]:
        """The pooled hidden layers and then the features, apart."""
        return torch.split(self.taps, list(self.tap_widths), 1)

    def error_from(self, exact: Self) -> float:
        """Return the distance from other outputs, over their length, at the worst of the taps."""
        pairs = zip(self.each_tap, exact.each_tap, strict=True)
        errors = [(found - true).norm() / true.norm().clamp(min=1e-12) for found, true in pairs]
        return float(torch.stack(errors).max())

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of several outputs as one."""
        inner = []
        for layers in zip(*(part.inner for part in parts), strict=True):
            inputs = torch.cat([layer.inputs for layer in layers])
            slopes = torch.cat([layer.slopes for layer in layers])
            inner.append(InnerActivation(inputs, slopes))
        thumbnail = torch.cat([part.thumbnail for part in parts])
        taps = torch.cat([part.taps for part in parts])
        return cls(thumbnail, taps, parts[0].tap_widths, inner)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply one function to every tensor."""
        inner = [
            InnerActivation(function(layer.inputs), function(layer.slopes)) for layer in self.inner
        ]
        return type(self)(function(self.thumbnail), function(self.taps), self.tap_widths, inner)

    def rows(self, which: NDArray[Any] | slice) -> Self:
        """Select images by a mask, by indices or by a slice."""
        return self.map(lambda tensor: tensor[which])

    def to(self, device: torch.device) -> Self:
        """Return these outputs on a device."""
        return self.map(lambda tensor: tensor.to(device))

    def __len__(self) -> int:
        return len(self.taps)


class Backbone:
    """A feature graph that is ready to run.

    Args:
        graph: The serialised graph.
        layout: How to read its outputs.
        engine: What runs it. The outputs go to its device.

    Raises:
        DemurError: The engine cannot load the graph, or computes something else from it.
    """

    def __init__(self, graph: bytes, layout: Layout, engine: Engine = DEFAULT_ENGINE) -> None:
        self.graph = graph
        self.layout = layout
        self._device = engine.device
        reference = Session(graph, engine.device.index, engine.threads)
        self.session: BaseSession = reference
        if engine.runtime == "openvino":
            session = OpenVINOSession(graph, engine.threads)
            self._check_agreement(session, reference)
            self.session = session

    def run(self, images: Pixels) -> BackboneOutput:
        """Run the graph on a batch of preprocessed images."""
        session = self.session
        if session.provider == CUDA_PROVIDER and session.fixed_batch is None:
            assert isinstance(session, Session)
            return self.layout.read(session.run_on_device(images), self._device)
        return self.layout.read(session.run(images), self._device)

    def _check_agreement(self, session: OpenVINOSession, reference: Session) -> None:
        """The bundle was calibrated in onnxruntime, so its rates hold only for the same outputs."""
        pictures = stand_ins([np.zeros(reference.row_shape, np.uint8)], tiny=False)
        images = np.array(list(islice(pictures, _TRIAL_IMAGES)))
        found = self.layout.read(session.run(images))
        error = found.error_from(self.layout.read(reference.run(images)))
        if not error <= session.tolerance:
            raise ModelError(
                f"On trial images, this network's features in {session.provider} are "
                f"{error:.1%} away from onnxruntime's: leave out {option('runtime')}."
            )
