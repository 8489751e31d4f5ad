"""Drop a network's last layers, to leave the features that a new head is fitted on.

This needs no weights, unlike `find_head`, so it also reads quantised networks and those with
several heads. It walks back from the outputs to the nearest layers, and takes what they read.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto

from demur.errors import ModelError
from demur.graph.editing import Nodes, copied
from demur.graph.operators import AVERAGES, LINK_FUNCTIONS, RESHAPES, STANDARD_DOMAINS
from demur.graph.tracing import TracedGraph
from demur.graph.wiring import needed_for, node_title, output_names
from demur.system.spelling import option

_CONVOLUTIONS = frozenset({"Conv", "QLinearConv", "ConvInteger"})
_LAYERS_WITH_QUANTISED_INPUT = frozenset({"QGemm", "QLinearMatMul", "QLinearConv"})
_LAYERS = (
    _CONVOLUTIONS
    | _LAYERS_WITH_QUANTISED_INPUT
    | {"Gemm", "MatMul", "Einsum", "FusedMatMul", "MatMulNBits", "MatMulInteger"}
    | {"MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
)

# A quantised operator, such as QLinearAdd, goes by the name of its float form in these sets.
_SCORE_READERS = LINK_FUNCTIONS | {"ArgMax", "TopK"}
_POOLS = AVERAGES | {"GlobalMaxPool"}
_LINEAR_STEPS = RESHAPES | {"QuantizeLinear", "DequantizeLinear", "Add", "Sub", "Mul", "Div", "Neg"}
_JOINS_AND_SPLITS = frozenset({"Concat", "Add", "Sub", "Sum", "Mean", "Split", "Slice", "Gather"})
_SQUASHES = frozenset({"Tanh", "HardSigmoid", "Softplus", "Softsign", "Exp", "Log"})
_ACTIVATIONS = _SQUASHES | {"Relu", "BatchNormalization"}

_KNOWN_DOMAINS = STANDARD_DOMAINS | {"com.microsoft"}
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
_WIDEST_FEATURES = 4096
"""A wider input to a normalised layer is a flattened map, and the layer makes its embedding."""


@dataclass(frozen=True)
class _Tail:
    """What lies between an output and the nearest layers."""

    layers: list[NodeProto] = field(default_factory=list)
    other_branches: list[str] = field(default_factory=list)
    """Vectors that are joined to the layers' outputs, and come from no layer."""
    operators: set[str] = field(default_factory=set)
    """The kinds of node on the way."""

    def has_any(self, operators: frozenset[str]) -> bool:
        return not self.operators.isdisjoint(operators)


def without_last_layers(
    model: ModelProto, batch: NDArray[np.uint8], classes: int | None
) -> tuple[ModelProto, str]:
    """Return the model with a matrix of features added, and the name of that tensor.

    The features of a network with no last layer are its own output.

    Args:
        model: A network that takes pixels.
        batch: Trial images, whose outputs help to tell class scores from features.
        classes: The number of class names that came with the network, if any did.

    Raises:
        ModelError: If no output is a vector, or if one may hold class scores and no layer can be
            found behind them.
    """
    graph = TracedGraph(model, batch)
    outputs = output_names(model)
    vectors = [name for name in outputs if graph.is_vector(name)]
    if not vectors:
        shape = graph.value(outputs[0]).shape[1:]
        raise ModelError(
            f"The network must end in pooled features, not in {shape}. Export it with its pooling "
            "layer, or with an average over the positions."
        )

    candidates = [_head_behind(graph, name, classes) for name in vectors]
    heads = _last_heads(model, graph, [head for head in candidates if head is not None])

    nodes = Nodes("backbone")
    # Layers that read the same tensor share their features.
    layers = {graph.source(layer): layer for head in heads for layer in head.layers}
    parts = [_input_features(graph, layer, nodes) for layer in layers.values()]
    parts += [_as_matrix(name, nodes) for head in heads for name in head.other_branches]
    if not parts:
        features = _as_matrix(vectors[0], nodes)
    elif len(parts) == 1:
        features = parts[0]
    else:
        features = nodes.add("Concat", *parts, axis=1)

    result = copied(model)
    result.graph.node.extend(nodes.made)
    return result, features


def _last_heads(model: ModelProto, graph: TracedGraph, heads: list[_Tail]) -> list[_Tail]:
    """Leave out the heads that feed others, such as that of an embedding that is an output too."""
    sources = [graph.source(layer) for head in heads for layer in head.layers]
    upstream = {node.output[0] for node in needed_for(sources, model.graph.node)}
    return [head for head in heads if any(layer.output[0] not in upstream for layer in head.layers)]


def _head_behind(graph: TracedGraph, output: str, classes: int | None) -> _Tail | None:
    """Return the last layers behind an output, or None if the output is features already."""
    tail = _tail_behind(graph, output, holds_scores=False)
    holds_scores = (
        tail.has_any(_SCORE_READERS)
        or graph.width(output) == classes
        or _sums_to_one(graph, output)
    )
    if holds_scores:
        tail = _tail_behind(graph, output, holds_scores=True)
        if not tail.layers:
            raise _no_last_layer(graph.producers[output])
        return tail
    if tail.layers and not _ends_a_backbone(graph, output, tail):
        return tail
    return None


def _ends_a_backbone(graph: TracedGraph, output: str, tail: _Tail) -> bool:
    """Return whether the tail's layers make features, and not class scores."""
    input_width = max(_input_width(graph, layer) for layer in tail.layers)
    if "BatchNormalization" in tail.operators and input_width > _WIDEST_FEATURES:
        return True

    activated = tail.has_any(_ACTIVATIONS)
    # Quantisation folds a ReLU into the layer before it, and leaves only its clipping to show.
    lowest = graph.value(output).astype(float).min()
    rectified = lowest >= 0 and _is_quantised(graph, output)
    windowed = any(_has_window(graph, layer) for layer in tail.layers)
    if activated or rectified or windowed:
        # Heads end like this too, but a head's layer narrows its input.
        return graph.width(output) >= input_width
    return False


def _tail_behind(graph: TracedGraph, output: str, holds_scores: bool) -> _Tail:
    """Walk back to the nearest layers. Known class scores may come through any activation."""
    tail = _Tail()
    seen: set[str] = set()
    # Each tensor goes with the vector at which its branch joined the others.
    waiting = [(output, output)]
    while waiting:
        tensor, branch = waiting.pop()
        if tensor in seen:
            continue
        seen.add(tensor)

        node = graph.producers.get(tensor)
        if node is None:
            tail.other_branches.append(branch)
            continue

        signals = graph.signals(node)
        if node.op_type in _LAYERS and len(signals) == 1:
            tail.layers.append(node)
        elif _can_follow_last_layer(graph, node, holds_scores, pooled=tail.has_any(_POOLS)):
            tail.operators.add(_float_operator(node))
            joins_branches = len(signals) > 1
            for name in reversed(signals):
                waiting.append((name, name if joins_branches else branch))
        elif _may_hide_a_layer(node):
            raise _no_last_layer(node)
        else:
            tail.other_branches.append(branch)
    return tail


def _can_follow_last_layer(
    graph: TracedGraph, node: NodeProto, holds_scores: bool, pooled: bool
) -> bool:
    """Return whether the node can stand between a last layer and the output.

    `pooled` says whether a pool has been met between this node and the output.
    """
    operator = _float_operator(node)
    signals = graph.signals(node)
    if len(signals) == 1 and operator in _SCORE_READERS | _POOLS | _LINEAR_STEPS | _SQUASHES:
        return True
    if operator == "BatchNormalization" and not pooled:
        return True
    if operator == "Relu" and pooled:  # SqueezeNet rectifies its class maps.
        return True
    if operator in _JOINS_AND_SPLITS or (holds_scores and not node.domain):
        return bool(signals) and all(graph.is_vector(name) for name in signals)
    return False


def _may_hide_a_layer(node: NodeProto) -> bool:
    return node.domain not in _KNOWN_DOMAINS or node.op_type in _CONTROL_FLOW


def _float_operator(node: NodeProto) -> str:
    return str(node.op_type).removeprefix("QLinear")


def _sums_to_one(graph: TracedGraph, output: str) -> bool:
    rows = graph.value(output).reshape(-1, graph.width(output)).astype(float)
    return bool(rows.min() >= 0 and np.allclose(rows.sum(axis=1), 1, atol=1e-3))


def _is_quantised(graph: TracedGraph, output: str) -> bool:
    """Return whether only linear steps and pools lie between integers and the output."""
    node = graph.producers[output]
    while node.op_type != "DequantizeLinear":
        if node.op_type not in _POOLS | _LINEAR_STEPS:
            return False
        signal = graph.signals(node)[0]
        node = graph.producers[signal]
    return True


def _has_window(graph: TracedGraph, layer: NodeProto) -> bool:
    """Return whether the layer is a convolution whose kernel covers more than one position."""
    if layer.op_type not in _CONVOLUTIONS:
        return False
    # QLinearConv takes its input's scale and zero point before its kernel.
    kernel = layer.input[3] if layer.op_type == "QLinearConv" else layer.input[1]
    window = graph.value(kernel).shape[2:]
    return math.prod(window) > 1


def _reads_whole_map(graph: TracedGraph, layer: NodeProto) -> bool:
    """Return whether a convolution acts as a fully connected layer, as in LeNet."""
    return _has_window(graph, layer) and graph.is_vector(layer.output[0])


def _input_width(graph: TracedGraph, layer: NodeProto) -> int:
    source = graph.source(layer)
    if _reads_whole_map(graph, layer):
        return graph.width(source)
    channel_axis = 1 if layer.op_type in _CONVOLUTIONS else -1
    return int(graph.value(source).shape[channel_axis])


def _input_features(graph: TracedGraph, layer: NodeProto, nodes: Nodes) -> str:
    """Add the nodes that make a layer's input a float matrix, averaged over its positions."""
    source = graph.source(layer)
    tensor = source
    if layer.op_type in _LAYERS_WITH_QUANTISED_INPUT:
        integers, scale, zero_point = layer.input[:3]
        tensor = nodes.add("DequantizeLinear", integers, scale, zero_point)
    if graph.is_vector(source) or _reads_whole_map(graph, layer):
        return _as_matrix(tensor, nodes)

    if layer.op_type not in _CONVOLUTIONS:
        channel_axis = graph.value(source).ndim - 1
        tensor = nodes.add("Transpose", tensor, perm=[0, channel_axis, *range(1, channel_axis)])
    pooled = nodes.add("GlobalAveragePool", tensor)
    return _as_matrix(pooled, nodes)


def _as_matrix(tensor: str, nodes: Nodes) -> str:
    floats = nodes.add("Cast", tensor, to=TensorProto.FLOAT)
    return nodes.add("Flatten", floats)


def _no_last_layer(node: NodeProto) -> ModelError:
    return ModelError(
        f"{option('new_head', True)} cannot find the last layer behind {node_title(node)}, and a "
        "head that was fitted on old class scores would see little. Export the network up to its "
        "pooled features, and give that file."
    )
