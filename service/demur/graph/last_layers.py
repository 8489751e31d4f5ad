"""Drop a network's last layers, to leave the features that a new head is fitted on.

This needs no weights, unlike `find_head`, so it also reads quantised networks and those with
several heads. It walks back from the outputs to the nearest layers, and takes what they read.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto

from demur.errors import ModelError
from demur.graph.editing import Nodes, copied, inputs_of, needed_for, node_title, probe

_CONVOLUTIONS = frozenset({"Conv", "QLinearConv", "ConvInteger"})
_READ_QUANTISED = frozenset({"QGemm", "QLinearMatMul", "QLinearConv"})
_LAYERS = (
    _CONVOLUTIONS
    | _READ_QUANTISED
    | {"Gemm", "MatMul", "Einsum", "FusedMatMul", "MatMulNBits", "MatMulInteger"}
    | {"MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
)
# A quantised operator, such as QLinearAdd, goes by the name of its float form in these sets.
_LINKS = frozenset({"Softmax", "LogSoftmax", "Sigmoid", "ArgMax", "TopK"})
_POOLS = frozenset({"GlobalAveragePool", "AveragePool", "ReduceMean", "GlobalMaxPool"})
_LINEAR_STEPS = frozenset(
    {"Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
    | {"QuantizeLinear", "DequantizeLinear", "Add", "Sub", "Mul", "Div", "Neg"}
)
_JOINS_AND_SPLITS = frozenset({"Concat", "Add", "Sub", "Sum", "Mean", "Split", "Slice", "Gather"})
_SQUASHES = frozenset({"Tanh", "HardSigmoid", "Softplus", "Softsign", "Exp", "Log"})
_KNOWN_DOMAINS = frozenset({"", "ai.onnx", "com.microsoft"})
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
_WIDEST_FEATURES = 4096
"""A wider input to a normalised layer is a flattened map, and the layer makes its embedding."""


@dataclass(frozen=True)
class _Tail:
    """What lies between an output and the nearest layers."""

    layers: list[NodeProto]
    other_branches: list[str]
    """Vectors that are joined to the layers' outputs, and come from no layer."""
    operators: set[str]
    """The kinds of node on the way."""


def without_last_layers(
    model: ModelProto, batch: NDArray[np.uint8], classes: int | None
) -> tuple[ModelProto, str]:
    """The model with a matrix of features added, and the name of that tensor.

    A network with no last layer gives its own output. `classes` is the number of class names
    that came with the network, if any did.

    Raises:
        ModelError: If an output may hold class scores, and no layer can be found behind them.
    """
    graph = _Graph(model, batch)
    outputs = [output.name for output in model.graph.output]
    vectors = [name for name in outputs if graph.is_vector(name)]
    if not vectors:
        shape = graph.value(outputs[0]).shape[1:]
        raise ModelError(f"The network must end in pooled features, not in {shape}.")
    tails = [_head_of(graph, name, classes) for name in vectors]
    heads = [tail for tail in tails if tail is not None]
    # An embedding may be an output too, but its layer is not the last if a head reads it.
    read = [graph.source(layer) for head in heads for layer in head.layers]
    earlier = {node.output[0] for node in needed_for(read, model.graph.node)}
    heads = [head for head in heads if any(x.output[0] not in earlier for x in head.layers)]

    nodes = Nodes("backbone")
    layers = {graph.source(layer): layer for head in heads for layer in head.layers}
    parts = [_features_of(graph, layer, nodes) for layer in layers.values()]
    parts += [_matrix(name, nodes) for head in heads for name in head.other_branches]
    if not parts:
        parts = [_matrix(vectors[0], nodes)]
    features = parts[0] if len(parts) == 1 else nodes.add("Concat", *parts, axis=1)
    result = copied(model)
    result.graph.node.extend(nodes.made)
    return result, features


class _Graph:
    """A model's wiring, and its tensors' values for a trial batch."""

    def __init__(self, model: ModelProto, batch: NDArray[np.uint8]) -> None:
        self._model = model
        size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or len(batch)
        self._batch = np.resize(batch, (size, *batch.shape[1:]))
        self._values: dict[str, NDArray[np.generic]] = {}
        self.producers = {name: node for node in model.graph.node for name in node.output}
        self._signal = {model.graph.input[0].name}
        for node in model.graph.node:
            if node.op_type in ("Shape", "Size") or not self.signals(node):
                continue
            # The range that dynamic quantisation measures only rescales the signal.
            measures = node.op_type == "DynamicQuantizeLinear"
            self._signal.update(node.output[:1] if measures else node.output)

    def signals(self, node: NodeProto) -> list[str]:
        """The node's inputs that carry the image."""
        read = node.input[:1] if node.op_type == "CastLike" else inputs_of(node)
        return [name for name in read if name in self._signal]

    def source(self, layer: NodeProto) -> str:
        """The tensor that a layer reads, before any dynamic quantisation."""
        (name,) = self.signals(layer)
        producer = self.producers.get(name)
        if producer is not None and producer.op_type == "DynamicQuantizeLinear":
            return str(producer.input[0])
        return name

    def value(self, name: str) -> NDArray[np.generic]:
        if name not in self._values:
            self._values[name] = np.asarray(probe(self._model, [name], self._batch)[0])
        return self._values[name]

    def width(self, name: str) -> int:
        return self.value(name).size // len(self._batch)

    def is_vector(self, name: str) -> bool:
        """Whether the tensor has one row of values an image."""
        values = self.value(name)
        if values.size == 0 or not np.issubdtype(values.dtype, np.number):
            return False
        return self.width(name) in (1, *values.shape)


def _head_of(graph: _Graph, output: str, classes: int | None) -> _Tail | None:
    """The last layers behind an output, or None if the output is features already."""
    tail = _tail_of(graph, output, scores=False)
    has_link = not tail.operators.isdisjoint(_LINKS)
    if has_link or graph.width(output) == classes or _sums_to_one(graph, output):
        tail = _tail_of(graph, output, scores=True)
        if not tail.layers:
            raise _no_last_layer(graph.producers[output])
        return tail
    if not tail.layers:
        return None
    inputs = max(_input_width(graph, layer) for layer in tail.layers)
    if "BatchNormalization" in tail.operators and inputs > _WIDEST_FEATURES:
        return None
    activated = not tail.operators.isdisjoint({"Relu", "BatchNormalization", *_SQUASHES})
    # Quantisation folds a ReLU into the layer before it, and leaves only its clipping to show.
    rectified = graph.value(output).astype(float).min() >= 0 and _is_quantised(graph, output)
    windowed = any(_has_window(graph, layer) for layer in tail.layers)
    if not (activated or rectified or windowed):
        return tail
    # Backbones end like this too, but theirs is a layer that keeps the width or adds to it.
    return tail if graph.width(output) < inputs else None


def _tail_of(graph: _Graph, output: str, scores: bool) -> _Tail:
    """Walk back to the nearest layers. Known class `scores` may come through any activation."""
    layers: list[NodeProto] = []
    other_branches: list[str] = []
    passed: set[str] = set()
    seen: set[str] = set()
    # Each tensor goes with the vector at which its branch joined the others.
    waiting = [(output, output)]
    while waiting:
        tensor, branch = waiting.pop()
        if tensor in seen:
            continue
        seen.add(tensor)
        node = graph.producers.get(tensor)
        signals = [] if node is None else graph.signals(node)
        if node is not None and node.op_type in _LAYERS and len(signals) == 1:
            layers.append(node)
        elif node is not None and _passes(graph, node, scores, not passed.isdisjoint(_POOLS)):
            passed.add(_kind(node))
            waiting += [(name, name if len(signals) > 1 else branch) for name in reversed(signals)]
        elif node is not None and _is_opaque(node):
            raise _no_last_layer(node)
        else:
            other_branches.append(branch)
    return _Tail(layers, other_branches, passed)


def _passes(graph: _Graph, node: NodeProto, scores: bool, pooled: bool) -> bool:
    """Whether the node can stand between a last layer and the output."""
    kind = _kind(node)
    signals = graph.signals(node)
    if len(signals) == 1 and kind in _LINKS | _POOLS | _LINEAR_STEPS | _SQUASHES:
        return True
    if kind == "BatchNormalization" and not pooled:
        return True
    if kind == "Relu" and pooled:  # SqueezeNet rectifies its class maps.
        return True
    if kind in _JOINS_AND_SPLITS or (scores and not node.domain):
        return bool(signals) and all(graph.is_vector(name) for name in signals)
    return False


def _is_opaque(node: NodeProto) -> bool:
    """Whether a layer could be hidden in the node."""
    return node.domain not in _KNOWN_DOMAINS or node.op_type in _CONTROL_FLOW


def _no_last_layer(node: NodeProto) -> ModelError:
    return ModelError(
        f"--new-head cannot find the last layer behind {node_title(node)}, and a head that was "
        "fitted on old class scores would see little. Export the network up to its pooled "
        "features, and give that file."
    )


def _kind(node: NodeProto) -> str:
    return str(node.op_type).removeprefix("QLinear")


def _sums_to_one(graph: _Graph, output: str) -> bool:
    rows = graph.value(output).reshape(-1, graph.width(output)).astype(float)
    return bool(rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=1e-3))


def _is_quantised(graph: _Graph, output: str) -> bool:
    node = graph.producers[output]
    while node.op_type != "DequantizeLinear":
        if node.op_type not in _POOLS | _LINEAR_STEPS:
            return False
        node = graph.producers[graph.signals(node)[0]]
    return True


def _has_window(graph: _Graph, layer: NodeProto) -> bool:
    """Whether the layer is a convolution whose kernel covers more than one place."""
    if layer.op_type not in _CONVOLUTIONS:
        return False
    kernel = layer.input[3 if layer.op_type == "QLinearConv" else 1]
    return math.prod(graph.value(kernel).shape[2:]) > 1


def _reads_whole_map(graph: _Graph, layer: NodeProto) -> bool:
    """Whether a convolution is a fully connected layer in disguise, as in LeNet."""
    return _has_window(graph, layer) and graph.is_vector(layer.output[0])


def _input_width(graph: _Graph, layer: NodeProto) -> int:
    source = graph.source(layer)
    if _reads_whole_map(graph, layer):
        return graph.width(source)
    return int(graph.value(source).shape[1 if layer.op_type in _CONVOLUTIONS else -1])


def _features_of(graph: _Graph, layer: NodeProto, nodes: Nodes) -> str:
    """Add the nodes that make a layer's input a float matrix, averaged over its places."""
    source = graph.source(layer)
    tensor = source
    if layer.op_type in _READ_QUANTISED:
        tensor = nodes.add("DequantizeLinear", *layer.input[:3])
    if not graph.is_vector(source) and not _reads_whole_map(graph, layer):
        if layer.op_type not in _CONVOLUTIONS:
            last = graph.value(source).ndim - 1
            tensor = nodes.add("Transpose", tensor, perm=[0, last, *range(1, last)])
        tensor = nodes.add("GlobalAveragePool", tensor)
    return _matrix(tensor, nodes)


def _matrix(tensor: str, nodes: Nodes) -> str:
    return nodes.add("Flatten", nodes.add("Cast", tensor, to=TensorProto.FLOAT))
