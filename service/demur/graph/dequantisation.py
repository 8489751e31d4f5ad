"""Make the last layers of an int8 network compute in float32, with the same weights.

The backbone stays as it is. The logits lose only their last rounding, to 256 levels.
"""

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, ValueInfoProto

from demur.graph.editing import Nodes, copied
from demur.graph.operators import AVERAGES, LINEAR_OPERATORS, LINK_FUNCTIONS, RESHAPES
from demur.graph.tracing import TracedGraph
from demur.graph.wiring import attributes_of, output_names

_ROUNDINGS = frozenset({"QuantizeLinear", "DequantizeLinear"})
_STATIC_LAYERS = frozenset({"QGemm", "QLinearMatMul", "QLinearConv"})
_DYNAMIC_LAYERS = frozenset({"MatMulInteger", "ConvInteger"})
_FUSED_DYNAMIC_LAYER = "DynamicQuantizeMatMul"
_QUANTISED_STEPS = frozenset(
    {"QLinearAdd", "QLinearMul", "QLinearConcat", "QLinearGlobalAveragePool"}
    | {"QLinearSoftmax", "QLinearSigmoid"}
)
_QUANTISED = _ROUNDINGS | _STATIC_LAYERS | _DYNAMIC_LAYERS | _QUANTISED_STEPS
_QUANTISED |= {_FUSED_DYNAMIC_LAYER}
_LAYERS = LINEAR_OPERATORS | _STATIC_LAYERS | _DYNAMIC_LAYERS | {_FUSED_DYNAMIC_LAYER}
_STEPS = (
    RESHAPES
    | AVERAGES
    | LINK_FUNCTIONS
    | _ROUNDINGS
    | _QUANTISED_STEPS
    | {"Add", "Sub", "Mul", "Div", "Concat", "BatchNormalization", "Relu", "Log"}
)


def with_float_last_layers(model: ModelProto, batch: NDArray[np.uint8]) -> ModelProto:
    """Return the model with no integers from its last layers on. A float one stays as it is.

    Args:
        model: A network that takes pixels.
        batch: Any images that it can run on.
    """
    if not any(node.op_type in _QUANTISED for node in model.graph.node):
        return model
    graph = TracedGraph(model, batch)
    ending = _FloatEnding(graph)
    outputs = [ending.float_form(name) or name for name in output_names(model)]

    result = copied(model)
    result.graph.node.extend(ending.nodes.made)
    # The outputs keep their names, which help to tell the answer from the others.
    for original, output in zip(result.graph.output, outputs, strict=True):
        if output != original.name:
            renamed = f"{original.name} (float)"
            result.graph.node.add(op_type="Identity", input=[output], output=[renamed])
            original.CopyFrom(ValueInfoProto(name=renamed))
    _drop_idle_rectifiers(result, batch, ending.rectifiers)
    return result


class _FloatEnding:
    """Float copies of the nodes from the last layers to the outputs."""

    def __init__(self, graph: TracedGraph) -> None:
        self.nodes = Nodes("float")
        self.rectifiers: dict[str, float] = {}
        """Each Relu that stands for a rounding's clipping at zero, with that rounding's step."""
        self._graph = graph
        self._copies: dict[str, str | None] = {}
        self._floats: dict[str, str] = {}

    def float_form(self, tensor: str) -> str | None:
        """Return a tensor's copy, or None if it does not come straight from last layers."""
        if tensor not in self._copies:
            self._copies[tensor] = self._copy(tensor)
        return self._copies[tensor]

    def _copy(self, tensor: str) -> str | None:
        node = self._graph.producers.get(tensor)
        if node is None:
            return None
        signals = self._graph.signals(node)
        if node.op_type in _LAYERS and signals == node.input[:1]:
            return self._layer(node)
        if node.op_type not in _STEPS or not signals:
            return None
        if not all(self.float_form(name) for name in signals):
            return None
        return self._step(node)

    def _step(self, node: NodeProto) -> str:
        inputs = [self._copies.get(name) or name for name in node.input]
        if node.op_type == "DequantizeLinear":
            return inputs[0]
        if node.op_type == "QuantizeLinear":
            return self._clipped(inputs[0], *node.input[1:])
        if node.op_type not in _QUANTISED_STEPS:
            copy, *_ = self.nodes.repeat(node, [self._without_range(name) for name in inputs])
            self.nodes.made[-1].doc_string = node.name or node.output[0]
            return copy

        # Each operand is followed by its scale and zero point, and so is the result.
        if node.op_type == "QLinearConcat":
            output_range = node.input[:2]
            starts = range(2, len(inputs), 3)
        else:
            starts = range(0, len(inputs) - 2, 3)
            output_range = node.input[3 * len(starts) :]
        operands = [self._real(*node.input[start : start + 3]) for start in starts]
        axis = {name: value for name, value in attributes_of(node).items() if name == "axis"}
        result = self.nodes.add(node.op_type.removeprefix("QLinear"), *operands, **axis)
        return self._clipped(result, *output_range)

    def _layer(self, node: NodeProto) -> str:
        if node.op_type in LINEAR_OPERATORS:
            return str(node.output[0])
        attributes = attributes_of(node)
        operator = next(name for name in LINEAR_OPERATORS if name in node.op_type)
        outputs_come_first = operator == "Conv" or bool(attributes.get("transB"))
        inputs = [*node.input, "", "", ""]  # Optional inputs may be left out at the end.

        if node.op_type in _DYNAMIC_LAYERS:
            # A later node multiplies by the scales.
            weights = self._weights(inputs[1], "", inputs[3], outputs_come_first)
            return self.nodes.add(operator, self._graph.source(node), weights, **attributes)
        if node.op_type == _FUSED_DYNAMIC_LAYER:
            weights = self._weights(inputs[1], inputs[2], inputs[3], outputs_come_first)
            product = self.nodes.add(operator, inputs[0], weights)
            return self.nodes.add("Add", product, inputs[4]) if inputs[4] else product

        if node.op_type == "QGemm":
            bias, scale, zero_point = inputs[6:9]
        else:
            scale, zero_point, bias = inputs[6:9]
        operands = [
            self._dequantised(*inputs[:3]),
            self._weights(inputs[3], inputs[4], inputs[5], outputs_come_first),
        ]
        if bias:
            step = self._values(inputs[1]) * self._values(inputs[4]) * attributes.get("alpha", 1)
            operands.append(self.nodes.constant(self._values(bias) * step, np.float32))
        return self._clipped(self.nodes.add(operator, *operands, **attributes), scale, zero_point)

    def _weights(self, integers: str, scale: str, zero_point: str, outputs_come_first: bool) -> str:
        """Add weights as floats. They have one range, or one for each of the layer's outputs."""
        values = self._values(integers)
        if outputs_come_first:
            values = values.T
        if zero_point:
            values = values - self._values(zero_point)
        if scale:
            values = values * self._values(scale)
        return self.nodes.constant(values.T if outputs_come_first else values, np.float32)

    def _real(self, integers: str, scale: str, zero_point: str) -> str:
        return self._copies.get(integers) or self._dequantised(integers, scale, zero_point)

    def _dequantised(self, integers: str, scale: str, zero_point: str) -> str:
        """Add a tensor as floats, only once, so that layers which share their features still do."""
        if integers not in self._floats:
            self._floats[integers] = self.nodes.add("DequantizeLinear", integers, scale, zero_point)
        return self._floats[integers]

    def _without_range(self, tensor: str) -> str:
        """Return the weights' scale alone, in place of its product with a measured range."""
        node = self._graph.producers.get(tensor)
        if node is None or node.op_type != "Mul" or self._graph.signals(node):
            return tensor
        for measured, fixed in (node.input, node.input[::-1]):
            producer = self._graph.producers.get(measured)
            if producer is not None and producer.op_type == "DynamicQuantizeLinear":
                return str(fixed)
        return tensor

    def _clipped(self, tensor: str, scale: str = "", zero_point: str = "") -> str:
        """Keep the ReLU that a quantiser may have folded into a range that starts at zero."""
        if not scale:
            return tensor
        zero = self._graph.value(zero_point) if zero_point else np.zeros(1, np.uint8)
        if not np.issubdtype(zero.dtype, np.integer) or zero.max() > np.iinfo(zero.dtype.name).min:
            return tensor
        rectified = self.nodes.add("Relu", tensor)
        self.rectifiers[rectified] = float(self._values(scale).max())
        return rectified

    def _values(self, name: str) -> NDArray[np.float64]:
        return self._graph.value(name).astype(np.float64)


def _drop_idle_rectifiers(
    model: ModelProto, batch: NDArray[np.uint8], rectifiers: dict[str, float]
) -> None:
    """Remove, in place, those that clip nothing: a range also starts at zero if its values do."""
    graph = TracedGraph(model, batch)
    for rectified, step in rectifiers.items():
        node = graph.producers[rectified]
        if graph.value(node.input[0]).astype(float).min() >= -step:
            node.op_type = "Identity"
