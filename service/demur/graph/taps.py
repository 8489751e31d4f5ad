"""Choose tensors at several depths of a network, and pool each to a short vector in the graph."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto

from demur.graph.editing import Nodes, cut, probe
from demur.graph.inputs import PIXELS
from demur.graph.operators import LINEAR_OPERATORS
from demur.graph.wiring import inputs_of, varying_tensors

_RELATIVE_DEPTHS = (0.25, 0.5, 0.75, 0.875)
_GRID_VALUES = 200
"""A map with few channels says little on average, so it keeps a grid of about this many values."""
_MAX_WIDTH = 4096


@dataclass(frozen=True)
class Tap:
    """A tensor inside the network that is pooled to a vector for each image."""

    tensor: str
    shape: tuple[int, ...]
    """The shape for one image, with the channels first however the tensor is laid out."""
    channels_last: bool = False

    @property
    def width(self) -> int:
        """The length of the pooled vector."""
        channels = self.shape[0]
        return channels * math.prod(self._grid)

    @property
    def _grid(self) -> list[int]:
        """The number of cells that pooling leaves along each axis after the channels."""
        channels, *lengths = self.shape
        if len(lengths) != 2:
            return [1] * len(lengths)
        side = max(1, math.isqrt(_GRID_VALUES // channels))
        return [min(side, length) for length in lengths]

    def pooled(self, nodes: Nodes) -> str:
        """Add the nodes that make the tensor a float matrix, with a row for each image."""
        tensor = self.tensor
        if self.channels_last:
            channel_axis = len(self.shape)
            tensor = nodes.add("Transpose", tensor, perm=[0, channel_axis, *range(1, channel_axis)])
        tensor = nodes.add("Cast", tensor, to=TensorProto.FLOAT)

        if math.prod(self._grid) > 1:
            _, height, width = self.shape
            rows, columns = self._grid
            # Two products are much quicker than AveragePool with a large window.
            across = nodes.constant(_averaging_matrix(width, columns).T, np.float32)
            tensor = nodes.add("MatMul", tensor, across)
            down = nodes.constant(_averaging_matrix(height, rows), np.float32)
            tensor = nodes.add("MatMul", down, tensor)
        elif self._grid:
            tensor = nodes.add("GlobalAveragePool", tensor)
        return nodes.add("Flatten", tensor)


def _averaging_matrix(length: int, cells: int) -> NDArray[np.float64]:
    """Return [cells, length] weights of equal windows, which overlap if the division is uneven."""
    stride = length // cells
    window = length - stride * (cells - 1)
    matrix = np.zeros((cells, length))
    for cell in range(cells):
        start = cell * stride
        matrix[cell, start : start + window] = 1 / window
    return matrix


def find_taps(model: ModelProto, features: list[str], batch: NDArray[np.uint8]) -> list[Tap]:
    """Return the pixels, then up to four tensors on the way to `features`, from shallow to deep."""
    _, height, width, channels = batch.shape
    pixels = Tap(PIXELS, (channels, height, width), channels_last=True)

    candidates = _tap_for_each_stage(model, features, batch)
    if not candidates:
        return [pixels]
    indices = {int(depth * len(candidates)) for depth in _RELATIVE_DEPTHS}
    hidden = [candidates[index] for index in sorted(indices)]
    return [pixels, *hidden]


def _tap_for_each_stage(
    model: ModelProto, features: list[str], batch: NDArray[np.uint8]
) -> list[Tap]:
    """Return the best tap of each stage that has a usable one."""
    stages = _stages(cut(model, features))
    if not stages:
        return []
    names = [name for stage in stages for name in stage]
    values = dict(zip(names, probe(model, names, batch), strict=True))

    best_taps = []
    for stage in stages:
        taps = [_as_tap(name, values[name].shape, batch.shape) for name in stage]
        usable = [tap for tap in taps if tap is not None and tap.width <= _MAX_WIDTH]
        maps = [tap for tap in usable if len(tap.shape) > 1]
        # The last one is what the next layer reads, but a map pools better than its flat form.
        if maps:
            best_taps.append(maps[-1])
        elif usable:
            best_taps.append(usable[-1])
    return best_taps


def _stages(model: ModelProto) -> list[list[str]]:
    """Return the tensors that all of the signal flows through, grouped by the layers before them.

    The groups before the first layer and after the last are left out: the pixels and the
    features stand for those.
    """
    varying = varying_tensors(model)
    nodes = [node for node in model.graph.node if not varying.isdisjoint(node.output)]

    def varying_inputs(node: NodeProto) -> list[str]:
        return [name for name in inputs_of(node) if name in varying]

    reads_left = Counter(name for node in nodes for name in varying_inputs(node))
    live = {PIXELS}
    layers = 0
    stages: dict[int, list[str]] = {}
    for node in nodes:
        reads_left.subtract(varying_inputs(node))
        live.update(node.output)
        live = {name for name in live if reads_left[name] > 0}
        if node.op_type in LINEAR_OPERATORS:
            layers += 1
        if live == {node.output[0]}:
            stages.setdefault(layers, []).append(node.output[0])
    return [stage for depth, stage in stages.items() if 0 < depth < layers]


def _as_tap(name: str, shape: tuple[int, ...], batch_shape: tuple[int, ...]) -> Tap | None:
    """Tell a tensor's layout from its shape, or return None if it cannot be pooled by image."""
    images, height, width, _ = batch_shape
    if shape[:1] != (images,):
        return None
    match shape[1:]:
        case (channels,):
            return Tap(name, (channels,))
        case (tokens, channels):
            return Tap(name, (channels, tokens), channels_last=True)
        case (first, second, third):
            # The two axes whose ratio is the image's are the spatial ones.
            aspect = height / width
            channels_last_misfit = abs(math.log(first / second / aspect))
            channels_first_misfit = abs(math.log(second / third / aspect))
            if channels_last_misfit < channels_first_misfit:
                return Tap(name, (third, first, second), channels_last=True)
            return Tap(name, (first, second, third))
    return None
