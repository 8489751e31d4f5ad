"""Fold a network's last layers, and the fixed arithmetic after them, into one affine map."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from demur.graph.editing import Nodes
from demur.graph.operators import AVERAGES, LINEAR_OPERATORS, RESHAPES
from demur.graph.tracing import TracedGraph
from demur.graph.wiring import attributes_of

_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization"})
_JOINS = frozenset({"Add", "Sub", "Sum", "Mean", "Concat"})
_DEFAULT_EPSILON = 1e-5

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Features:
    """A tensor that a last layer reads."""

    tensor: str
    pooling: Literal["none", "map", "tokens"] = "none"
    """What to average over. Averaging commutes with a linear layer, so it may come first."""

    def matrix(self, nodes: Nodes) -> str:
        """Add the nodes that make the tensor a matrix, with a row for each image."""
        tensor = self.tensor
        if self.pooling == "tokens":
            tensor = nodes.add("Transpose", tensor, perm=[0, 2, 1])
        if self.pooling != "none":
            tensor = nodes.add("GlobalAveragePool", tensor)
        return nodes.add("Flatten", tensor)


@dataclass(frozen=True)
class AffineMap:
    """A vector that is the sum of matrix @ features over some features, plus a bias."""

    matrices: dict[Features, Array]
    bias: Array

    @classmethod
    def identity(cls, tensor: str, width: int) -> Self:
        """Return the map that takes a tensor's own values as its features."""
        return cls({Features(tensor): np.eye(width)}, np.zeros(width))

    def scaled(self, gain: Array | float, offset: Array | float = 0.0) -> "AffineMap":
        """Return gain × this + offset. Each is one number, or one for each row."""
        column = np.reshape(gain, (-1, 1))
        matrices = {features: column * matrix for features, matrix in self.matrices.items()}
        return AffineMap(matrices, self.bias * gain + offset)

    def padded(self, before: int, after: int) -> "AffineMap":
        """Return this with rows of zeros around it."""
        rows = ((before, after), (0, 0))
        matrices = {features: np.pad(matrix, rows) for features, matrix in self.matrices.items()}
        return AffineMap(matrices, np.pad(self.bias, (before, after)))

    def rows(self, chosen: NDArray[np.intp]) -> "AffineMap":
        """Return the map of some of the classes."""
        matrices = {features: matrix[chosen] for features, matrix in self.matrices.items()}
        return AffineMap(matrices, self.bias[chosen])

    def __add__(self, other: "AffineMap") -> "AffineMap":
        matrices = dict(self.matrices)
        for features, matrix in other.matrices.items():
            matrices[features] = matrices.get(features, 0) + matrix
        return AffineMap(matrices, self.bias + other.bias)


class NotAffineError(Exception):
    """A node that is not affine comes after the last layer.

    Args:
        node: That node.
        reads_class_maps: Whether it is all that parts a convolution from the pooling of its maps.
    """

    def __init__(self, node: NodeProto, reads_class_maps: bool = False) -> None:
        super().__init__(node.op_type)
        self.node = node
        self.reads_class_maps = reads_class_maps


def affine_map_behind(graph: TracedGraph, tensor: str, pooled: bool = False) -> AffineMap:
    """Return a tensor as an affine map of what the nearest linear layers read.

    Reshapes are taken to keep the classes in order, so the caller must check the result.

    Args:
        graph: The network.
        tensor: One that depends on the image.
        pooled: Whether its positions are averaged later.

    Raises:
        NotAffineError: It is no such map.
    """
    node = graph.producers[tensor]
    signals = graph.signals(node)
    if not signals or not graph.producers.keys() >= set(signals):
        raise NotAffineError(node)
    if len(signals) > 1:
        return _joined(graph, node, pooled)
    if node.op_type in LINEAR_OPERATORS:
        return _layer(graph, node, pooled)
    if node.op_type in _ARITHMETIC:
        gain, offset = _gain_and_offset(graph, node)
        inner = affine_map_behind(graph, signals[0], pooled)
        if not {gain.size, offset.size} <= {1, len(inner.bias)}:
            raise NotAffineError(node)
        return inner.scaled(gain, offset)
    if node.op_type in RESHAPES | AVERAGES or _drops_an_axis(graph, node):
        return affine_map_behind(graph, signals[0], pooled or node.op_type in AVERAGES)

    chosen = _chosen_classes(graph, node)
    if chosen is not None:
        return affine_map_behind(graph, signals[0], pooled).rows(chosen)

    # SqueezeNet rectifies its class maps before pooling them.
    follows_convolution = graph.producers[signals[0]].op_type == "Conv"
    raise NotAffineError(node, node.op_type == "Relu" and pooled and follows_convolution)


def linear_weights(graph: TracedGraph, layer: NodeProto) -> tuple[Array, Array]:
    """Return a Gemm's, a MatMul's or a convolution's matrix, as [outputs, inputs], and its bias."""
    matrix, *biases = [graph.value(name).astype(float) for name in layer.input[1:] if name]
    attributes = attributes_of(layer)
    if layer.op_type == "Conv":
        matrix = matrix.reshape(len(matrix), -1)
    elif not attributes.get("transB"):
        matrix = np.atleast_2d(matrix.T)  # MatMul takes a vector for one output.

    # Gemm computes alpha × input @ matrix + beta × bias.
    bias = np.zeros(len(matrix))
    if biases:
        bias = bias + biases[0].ravel() * attributes.get("beta", 1)
    return matrix * attributes.get("alpha", 1), bias


def _drops_an_axis(graph: TracedGraph, node: NodeProto) -> bool:
    """Return whether the node takes the only entry along an axis, as of a lone query's logits."""
    if node.op_type != "Gather" or graph.signals(node) != node.input[:1]:
        return False
    axis = attributes_of(node).get("axis", 0)
    return bool(graph.value(node.input[0]).shape[axis] == graph.value(node.input[1]).size == 1)


def _chosen_classes(graph: TracedGraph, node: NodeProto) -> NDArray[np.intp] | None:
    """Return the columns that a node takes from a matrix, as in `logits[:, 1:]`, if it does so."""
    if node.op_type not in ("Gather", "Slice") or graph.signals(node) != node.input[:1]:
        return None
    if graph.value(node.input[0]).ndim != 2 or len(node.input) == 1:
        return None
    columns = np.arange(graph.width(node.input[0]))
    arguments: list[Any] = [name and graph.value(name).ravel().tolist() for name in node.input[1:]]
    if node.op_type == "Gather":
        return columns[arguments[0]] if attributes_of(node).get("axis") in (1, -1) else None

    # The axes and the steps are optional. Without axes, the columns' bounds come second.
    arguments += [[], []]
    starts, ends, axes, steps = arguments[:4]
    for place, axis in enumerate(axes or range(len(starts))):
        if axis in (1, -1):
            return columns[starts[place] : ends[place] : steps[place] if steps else 1]
    return None


def _layer(graph: TracedGraph, layer: NodeProto, pooled: bool) -> AffineMap:
    source = layer.input[0]
    if graph.signals(layer) != [source] or attributes_of(layer).get("group", 1) > 1:
        raise NotAffineError(layer)
    matrix, bias = linear_weights(graph, layer)
    if matrix.ndim != 2:
        raise NotAffineError(layer)

    shape = graph.value(source).shape
    is_convolution = layer.op_type == "Conv"
    # A convolution as large as its input is a fully connected layer too, as in LeNet.
    if graph.width(source) == matrix.shape[1] and graph.width(layer.output[0]) == len(matrix):
        features = Features(source)
    elif pooled and is_convolution and shape[1] == matrix.shape[1]:
        features = Features(source, "map")
    elif pooled and not is_convolution and len(shape) == 3:
        features = Features(source, "tokens")
    else:
        raise NotAffineError(layer, reads_class_maps=pooled and is_convolution)
    return AffineMap({features: matrix}, bias)


def _joined(graph: TracedGraph, node: NodeProto, pooled: bool) -> AffineMap:
    """Return the map of several classifiers that are added, averaged or set side by side."""
    if node.op_type not in _JOINS or graph.signals(node) != list(node.input):
        raise NotAffineError(node)
    try:
        parts = [affine_map_behind(graph, name, pooled) for name in node.input]
    except NotAffineError as error:
        raise NotAffineError(error.node) from error  # One branch's class maps prove nothing.
    parts = [_before_batch_norm(graph, part) for part in parts]
    heights = [len(part.bias) for part in parts]

    if node.op_type == "Concat" and not pooled:
        parts = [
            part.padded(sum(heights[:index]), sum(heights[index + 1 :]))
            for index, part in enumerate(parts)
        ]
    elif len(set(heights)) > 1:
        raise NotAffineError(node)
    elif node.op_type in ("Mean", "Concat"):  # The latter are stacked, and then averaged.
        parts = [part.scaled(1 / len(parts)) for part in parts]
    elif node.op_type == "Sub":
        parts[1] = parts[1].scaled(-1.0)
    return sum(parts[1:], start=parts[0])


def _before_batch_norm(graph: TracedGraph, original: AffineMap) -> AffineMap:
    """Fold in a batch norm before a layer, so that LeViT's two heads share one set of features."""
    result = AffineMap({}, original.bias)
    for features, matrix in original.matrices.items():
        node = graph.producers[features.tensor]
        if node.op_type == "BatchNormalization" and graph.value(features.tensor).ndim == 2:
            gain, offset = _gain_and_offset(graph, node)
            result += AffineMap({Features(node.input[0]): matrix * gain}, matrix @ offset)
        else:
            result += AffineMap({features: matrix}, np.zeros(len(matrix)))
    return result


def _gain_and_offset(graph: TracedGraph, node: NodeProto) -> tuple[Array, Array]:
    """Return what a node of fixed arithmetic multiplies its signal by, and then adds to it."""
    (signal,) = graph.signals(node)
    constants = [graph.value(name).astype(float).ravel() for name in node.input if name != signal]
    signal_is_first = node.input[0] == signal
    one = np.ones(1)
    zero = np.zeros(1)
    match node.op_type, constants:
        case "Neg", []:
            return -one, zero
        case "Add", [constant]:
            return one, constant
        case "Sub", [constant]:
            return (one, -constant) if signal_is_first else (-one, constant)
        case "Mul", [constant]:
            return constant, zero
        case "Div", [constant] if signal_is_first:
            return 1 / constant, zero
        case "BatchNormalization", [scale, shift, mean, variance]:
            epsilon = attributes_of(node).get("epsilon", _DEFAULT_EPSILON)
            gain = scale / np.sqrt(variance + epsilon)
            return gain, shift - gain * mean
    raise NotAffineError(node)
