"""Drop a network's last layers, to leave the features that a new head is fitted on.

This needs no weights, unlike `find_head`, so it also reads quantised networks and those with
several heads. There are three steps:

1. Each output is found to come from a head, or to hold features already.
2. A head that only feeds another is left in place.
3. What the remaining heads read is pooled, and joined into one matrix.
"""

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from demur.errors import ModelError
from demur.graph.editing import Nodes, copied
from demur.graph.tails import (
    LINEAR_STEPS,
    POOLS,
    SCORE_READERS,
    SQUASHES,
    Layer,
    Tail,
    no_last_layer_error,
    tail_behind,
)
from demur.graph.tracing import TracedGraph
from demur.graph.wiring import needed_for, output_names

_ACTIVATIONS = SQUASHES | {"Relu", "BatchNormalization"}
_LAYERS_WITH_QUANTISED_INPUT = frozenset({"QGemm", "QLinearMatMul", "QLinearConv"})
_WIDEST_FEATURES = 4096
"""A wider input to a normalised layer is a flattened map, and the layer makes its embedding."""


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
    heads = _last_heads(model, [head for head in candidates if head is not None])

    nodes = Nodes("backbone")
    features = _joined_inputs(heads, nodes) if heads else _as_matrix(vectors[0], nodes)
    result = copied(model)
    result.graph.node.extend(nodes.made)
    return result, features


def _head_behind(graph: TracedGraph, output: str, classes: int | None) -> Tail | None:
    """Return the last layers behind an output, or None if the output is features already."""
    tail = tail_behind(graph, output, holds_scores=False)
    holds_scores = (
        tail.has_any(SCORE_READERS) or graph.width(output) == classes or _sums_to_one(graph, output)
    )
    if holds_scores:
        tail = tail_behind(graph, output, holds_scores=True)
        if not tail.layers:
            raise no_last_layer_error(graph.producers[output])
        return tail
    if not tail.layers or _makes_features(graph, output, tail):
        return None
    return tail


def _sums_to_one(graph: TracedGraph, output: str) -> bool:
    rows = graph.value(output).reshape(-1, graph.width(output)).astype(float)
    return bool(rows.min() >= 0 and np.allclose(rows.sum(axis=1), 1, atol=1e-3))


def _makes_features(graph: TracedGraph, output: str, tail: Tail) -> bool:
    """Return whether a tail's layers are a backbone's last hidden ones, and not a head."""
    input_width = max(layer.input_width for layer in tail.layers)
    if "BatchNormalization" in tail.operators and input_width > _WIDEST_FEATURES:
        return True
    if graph.width(output) < input_width:  # A head has fewer classes than features.
        return False
    is_activated = tail.has_any(_ACTIVATIONS) or _hides_a_relu(graph, output)
    return is_activated or any(layer.has_window for layer in tail.layers)


def _hides_a_relu(graph: TracedGraph, output: str) -> bool:
    """Return whether the output comes from integers, and is never negative.

    Quantisation folds a ReLU into the layer before it, and leaves only its clipping to show.
    """
    if graph.value(output).astype(float).min() < 0:
        return False
    node = graph.producers[output]
    while node.op_type in POOLS | LINEAR_STEPS:
        if node.op_type == "DequantizeLinear":
            return True
        signal = graph.signals(node)[0]
        node = graph.producers[signal]
    return False


def _last_heads(model: ModelProto, heads: list[Tail]) -> list[Tail]:
    """Leave out the heads that feed others, such as that of an embedding that is an output too."""
    sources = [layer.source for head in heads for layer in head.layers]
    upstream = {node.output[0] for node in needed_for(sources, model.graph.node)}
    last = []
    for head in heads:
        outputs = {layer.node.output[0] for layer in head.layers}
        if not outputs <= upstream:
            last.append(head)
    return last


def _joined_inputs(heads: list[Tail], nodes: Nodes) -> str:
    """Add the nodes that lay all that the heads read side by side."""
    # Layers that read the same tensor share their features.
    layers = {layer.source: layer for head in heads for layer in head.layers}
    parts = [_input_features(layer, nodes) for layer in layers.values()]
    for head in heads:
        parts += [_as_matrix(name, nodes) for name in head.other_branches]
    if len(parts) == 1:
        return parts[0]
    return nodes.add("Concat", *parts, axis=1)


def _input_features(layer: Layer, nodes: Nodes) -> str:
    """Add the nodes that make a layer's input a float matrix, averaged over its positions."""
    tensor = layer.source
    if layer.node.op_type in _LAYERS_WITH_QUANTISED_INPUT:
        integers, scale, zero_point = layer.node.input[:3]
        tensor = nodes.add("DequantizeLinear", integers, scale, zero_point)
    if layer.graph.is_vector(layer.source) or layer.reads_whole_map:
        return _as_matrix(tensor, nodes)

    if not layer.is_convolution:
        channel_axis = layer.graph.value(layer.source).ndim - 1
        tensor = nodes.add("Transpose", tensor, perm=[0, channel_axis, *range(1, channel_axis)])
    pooled = nodes.add("GlobalAveragePool", tensor)
    return _as_matrix(pooled, nodes)


def _as_matrix(tensor: str, nodes: Nodes) -> str:
    floats = nodes.add("Cast", tensor, to=TensorProto.FLOAT)
    return nodes.add("Flatten", floats)
