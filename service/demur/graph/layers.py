"""Find the fully connected layers before the last, and the slopes of their activations."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto

from demur.errors import ModelError
from demur.graph.editing import Nodes, varying_tensors
from demur.graph.head import linear_weights

_ELEMENTWISE = frozenset(
    {"Identity", "Dropout", "Add", "Sub", "Mul", "Div", "Pow", "BatchNormalization", "Clip"}
    | {"Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Erf", "Tanh", "Sigmoid"}
    | {"HardSigmoid", "HardSwish", "Softplus", "Softsign", "Mish", "Swish"}
)
_STEP = 2**-8


@dataclass(frozen=True)
class InnerLayer:
    """output = activation(weights @ [source, 1]). A bias added later is part of the activation."""

    source: str
    linear_output: str
    activation: list[NodeProto]
    output: str
    weights: NDArray[np.float32]

    def input_and_slopes(self, nodes: Nodes) -> list[str]:
        """A central difference gives the slope of any activation, however it was exported."""
        above, below = (self._activated(nodes, step) for step in (_STEP, -_STEP))
        slopes = nodes.add(
            "Div", nodes.add("Sub", above, below), nodes.constant(2 * _STEP, np.float32)
        )
        return [nodes.add("Cast", name, to=TensorProto.FLOAT) for name in (self.source, slopes)]

    def _activated(self, nodes: Nodes, step: float) -> str:
        def precise(name: str) -> str:
            """float16 is too coarse for a difference."""
            return names[name] if name in names else nodes.add("Cast", name, to=TensorProto.FLOAT)

        names = {"": ""}  # An optional input that is left out stays so.
        step_size = nodes.constant(step, np.float32)
        names[self.linear_output] = nodes.add("Add", precise(self.linear_output), step_size)
        for node in self.activation:
            inputs = node.input[:1] if node.op_type == "Dropout" else node.input
            names[node.output[0]] = nodes.add(node.op_type, *map(precise, inputs))
            nodes.made[-1].attribute.extend(node.attribute)
        return names[self.output]


def find_inner_layers(
    model: ModelProto, features: str, count: int, batch: NDArray[np.uint8]
) -> list[InnerLayer]:
    """Walk back from the tensor that the last layer reads."""
    varying, layers = varying_tensors(model), list[InnerLayer]()
    needed, output, activation = {features}, features, []
    for node in reversed(model.graph.node):
        if len(layers) == count:
            break
        if needed.isdisjoint(node.output):
            continue
        needed -= set(node.output)
        if node.op_type in _ELEMENTWISE:
            activation.append(node)
            needed |= varying.intersection(node.input)
        elif node.op_type in ("Gemm", "MatMul") and not needed:
            weights = linear_weights(model, node, batch)
            layers.append(
                InnerLayer(node.input[0], node.output[0], activation[::-1], output, weights)
            )
            needed, output, activation = {node.input[0]}, node.input[0], []
        else:
            most = len(layers) + 1
            raise ModelError(
                f"{node.op_type} node {node.name or node.output[0]!r} is not part of a fully "
                f"connected layer, so --layers can be at most {most}."
            )
    return layers
