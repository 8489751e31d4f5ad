"""Find the fully connected layers before the last, and the slopes of their activations."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto

from demur.errors import ModelError
from demur.graph.affine import linear_weights
from demur.graph.editing import Nodes
from demur.graph.head import Head
from demur.graph.tracing import TracedGraph
from demur.graph.wiring import varying_tensors
from demur.system.spelling import option

_ELEMENTWISE = frozenset(
    {"Identity", "Dropout", "Add", "Sub", "Mul", "Div", "Pow", "BatchNormalization", "Clip"}
    | {"Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Erf", "Tanh", "Sigmoid"}
    | {"HardSigmoid", "HardSwish", "Softplus", "Softsign", "Mish", "Swish"}
)
_DIFFERENCE_STEP = 2**-8


@dataclass(frozen=True)
class InnerLayer:
    """A fully connected layer: output = activation(weights @ [source, 1]).

    A bias that a later node adds counts as part of the activation.
    """

    source: str
    linear_output: str
    activation: list[NodeProto]
    output: str
    weights: NDArray[np.float32]

    def input_and_slopes(self, nodes: Nodes) -> list[str]:
        """Add the nodes that give the layer's input and its activation's slopes, as float32.

        A central difference gives the slope of any activation, however it was exported.
        """
        above = self._shifted_activation(nodes, _DIFFERENCE_STEP)
        below = self._shifted_activation(nodes, -_DIFFERENCE_STEP)
        rise = nodes.add("Sub", above, below)
        run = nodes.constant(2 * _DIFFERENCE_STEP, np.float32)
        slopes = nodes.add("Div", rise, run)
        return [nodes.add("Cast", name, to=TensorProto.FLOAT) for name in (self.source, slopes)]

    def _shifted_activation(self, nodes: Nodes, shift: float) -> str:
        """Add the nodes that compute activation(linear output + shift)."""
        copies = {"": ""}  # An optional input that is left out stays so.

        def as_float32(name: str) -> str:
            # float16 is too coarse for a difference.
            if name in copies:
                return copies[name]
            return nodes.add("Cast", name, to=TensorProto.FLOAT)

        offset = nodes.constant(shift, np.float32)
        copies[self.linear_output] = nodes.add("Add", as_float32(self.linear_output), offset)
        for node in self.activation:
            originals = node.input[:1] if node.op_type == "Dropout" else node.input
            inputs = [as_float32(name) for name in originals]
            copies[node.output[0]] = nodes.add(node.op_type, *inputs)
            nodes.made[-1].attribute.extend(node.attribute)
        return copies[self.output]


def find_inner_layers(
    model: ModelProto, head: Head, count: int, batch: NDArray[np.uint8]
) -> list[InnerLayer]:
    """Return the fully connected layers that lead to the head, from the last backwards.

    Args:
        model: A network that takes pixels.
        head: Its last layer.
        count: The number of layers to find.
        batch: Any images that the network can run on.

    Raises:
        ModelError: If another kind of node comes before `count` layers are found.
    """
    if count and len(head.features) > 1:
        raise ModelError(
            f"The network joins the layers of {len(head.features)} branches, so "
            f"{option('layers')} can be at most 1."
        )
    graph = TracedGraph(model, batch)
    varying = varying_tensors(model)
    layers: list[InnerLayer] = []
    output = head.features[0].tensor
    needed = {output}
    activation: list[NodeProto] = []

    for node in reversed(model.graph.node):
        if len(layers) == count:
            break
        if needed.isdisjoint(node.output):
            continue
        needed.difference_update(node.output)

        if node.op_type in _ELEMENTWISE:
            activation.insert(0, node)
            needed.update(varying.intersection(node.input))
        elif node.op_type in ("Gemm", "MatMul") and not needed:
            layer = InnerLayer(
                source=node.input[0],
                linear_output=node.output[0],
                activation=activation,
                output=output,
                weights=np.column_stack(linear_weights(graph, node)).astype(np.float32),
            )
            layers.append(layer)
            output = layer.source
            needed = {output}
            activation = []
        else:
            name = node.name or node.output[0]
            raise ModelError(
                f"{node.op_type} node {name!r} is not part of a fully connected layer, "
                f"so {option('layers')} can be at most {len(layers) + 1}."
            )
    return layers
