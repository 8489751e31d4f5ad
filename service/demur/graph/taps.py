"""Choose tensors at several depths of a network, and pool each to a short vector in the graph."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from demur.graph.editing import Nodes, cut, inputs_of, probe, varying_tensors
from demur.graph.head import LINEAR_OPERATORS
from demur.graph.inputs import PIXELS

_DEPTHS = (0.25, 0.5, 0.75, 0.875)
_GRID_VALUES = 200
"""A map with few channels says little on average, so it keeps a grid of about this many values."""
_MAX_WIDTH = 4096


@dataclass(frozen=True)
class Tap:
    tensor: str
    shape: tuple[int, ...]
    """Of one image's part, with the channels first."""
    channels_last: bool = False

    @property
    def width(self) -> int:
        return self.shape[0] * math.prod(self._grid)

    @property
    def _grid(self) -> list[int]:
        channels, *lengths = self.shape
        side = max(1, math.isqrt(_GRID_VALUES // channels)) if len(lengths) == 2 else 1
        return [min(side, length) for length in lengths]

    def pooled(self, nodes: Nodes) -> str:
        """Add the nodes that make the tensor a float matrix, with a row for each image."""
        tensor, rank = self.tensor, len(self.shape)
        if self.channels_last:
            tensor = nodes.add("Transpose", tensor, perm=[0, rank, *range(1, rank)])
        tensor = nodes.add("Cast", tensor, to=TensorProto.FLOAT)
        if math.prod(self._grid) > 1:
            # Two products are much quicker than AveragePool with a large window.
            rows, columns = map(_averaging, self.shape[1:], self._grid)
            tensor = nodes.add("MatMul", tensor, nodes.constant(columns.T, np.float32))
            tensor = nodes.add("MatMul", nodes.constant(rows, np.float32), tensor)
        elif self._grid:
            tensor = nodes.add("GlobalAveragePool", tensor)
        return nodes.add("Flatten", tensor)


def _averaging(length: int, cells: int) -> NDArray[np.float64]:
    """[cells, length]: equal windows, which overlap where the length does not divide evenly."""
    stride = length // cells
    window = length - stride * (cells - 1)
    offsets = np.arange(length) - stride * np.arange(cells)[:, None]
    return np.asarray(((offsets >= 0) & (offsets < window)) / window)


def find_taps(model: ModelProto, features: str, batch: NDArray[np.uint8]) -> list[Tap]:
    """The pixels, then up to four tensors on the way to `features`, from shallow to deep."""
    _, height, width, channels = batch.shape
    stages = _stages(cut(model, [features]))
    names = [name for stage in stages for name in stage]
    values = dict(zip(names, probe(model, names, batch), strict=True)) if names else {}
    candidates = []
    for stage in stages:
        taps = [_tap(name, values[name].shape, len(batch), height / width) for name in stage]
        # The last one is what the next layer reads, but a map pools better than its flat form.
        usable = [tap for tap in reversed(taps) if tap and tap.width <= _MAX_WIDTH]
        candidates += sorted(usable, key=lambda tap: len(tap.shape) == 1)[:1]
    chosen = {int(depth * len(candidates)) for depth in _DEPTHS if candidates}
    pixels = Tap(PIXELS, (channels, height, width), channels_last=True)
    return [pixels, *(candidates[index] for index in sorted(chosen))]


def _stages(model: ModelProto) -> list[list[str]]:
    """The tensors that all of the signal flows through, grouped by the layers before them.

    The groups before the first layer and after the last are left out: the pixels and the
    features stand for those.
    """
    varying = varying_tensors(model)
    nodes = [node for node in model.graph.node if not varying.isdisjoint(node.output)]
    readers = Counter(name for node in nodes for name in inputs_of(node) if name in varying)
    live, layers = {PIXELS}, 0
    stages: dict[int, list[str]] = {}
    for node in nodes:
        readers.subtract(name for name in inputs_of(node) if name in varying)
        live = {name for name in (*live, *node.output) if readers[name] > 0}
        layers += node.op_type in LINEAR_OPERATORS
        if live == {node.output[0]}:
            stages.setdefault(layers, []).append(node.output[0])
    return [stage for depth, stage in stages.items() if 0 < depth < layers]


def _tap(name: str, shape: tuple[int, ...], images: int, aspect: float) -> Tap | None:
    if shape[:1] != (images,):
        return None
    match shape[1:]:
        case (channels,):
            return Tap(name, (channels,))
        case (tokens, channels):
            return Tap(name, (channels, tokens), channels_last=True)
        case (first, second, third):
            # The two axes whose ratio is the image's are the spatial ones.
            if abs(math.log(first / second / aspect)) < abs(math.log(second / third / aspect)):
                return Tap(name, (third, first, second), channels_last=True)
            return Tap(name, (first, second, third))
    return None
