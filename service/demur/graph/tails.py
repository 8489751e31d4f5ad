"""Walk back from a network's output to the nearest layers, in float or quantised form."""

import math
from dataclasses import dataclass, field

from onnx import NodeProto

from demur.errors import ModelError
from demur.graph.operators import AVERAGES, LINK_FUNCTIONS, RESHAPES, STANDARD_DOMAINS
from demur.graph.tracing import TracedGraph
from demur.graph.wiring import node_title
from demur.system.spelling import option

_CONVOLUTIONS = frozenset({"Conv", "QLinearConv", "ConvInteger"})
_PRODUCTS = frozenset(
    {"Gemm", "MatMul", "Einsum", "FusedMatMul", "QGemm", "QLinearMatMul", "MatMulNBits"}
    | {"MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
)

# A quantised operator, such as QLinearAdd, goes by the name of its float form in these sets.
SCORE_READERS = LINK_FUNCTIONS | {"ArgMax", "TopK"}
POOLS = AVERAGES | {"GlobalMaxPool"}
LINEAR_STEPS = RESHAPES | {"QuantizeLinear", "DequantizeLinear", "Add", "Sub", "Mul", "Div", "Neg"}
SQUASHES = frozenset({"Tanh", "HardSigmoid", "Softplus", "Softsign", "Exp", "Log"})
_JOINS_AND_SPLITS = frozenset({"Concat", "Add", "Sub", "Sum", "Mean", "Split", "Slice", "Gather"})

_KNOWN_DOMAINS = STANDARD_DOMAINS | {"com.microsoft"}
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})


@dataclass(frozen=True)
class Layer:
    """A node that applies fixed weights to one tensor."""

    graph: TracedGraph
    node: NodeProto

    @property
    def source(self) -> str:
        """The tensor that it reads."""
        return self.graph.source(self.node)

    @property
    def is_convolution(self) -> bool:
        """Whether it finds its input's channels on axis 1. The others find them on the last."""
        return self.node.op_type in _CONVOLUTIONS

    @property
    def has_window(self) -> bool:
        """Whether it is a convolution whose kernel covers more than one position."""
        if not self.is_convolution:
            return False
        # QLinearConv takes its input's scale and zero point before its kernel.
        kernel = self.node.input[3 if self.node.op_type == "QLinearConv" else 1]
        window = self.graph.value(kernel).shape[2:]
        return math.prod(window) > 1

    @property
    def reads_whole_map(self) -> bool:
        """Whether it is a convolution that acts as a fully connected layer, as in LeNet."""
        return self.has_window and self.graph.is_vector(self.node.output[0])

    @property
    def input_width(self) -> int:
        """The number of features that it reads."""
        if self.reads_whole_map:
            return self.graph.width(self.source)
        channel_axis = 1 if self.is_convolution else -1
        return int(self.graph.value(self.source).shape[channel_axis])


@dataclass(frozen=True)
class Tail:
    """What lies between an output and the nearest layers."""

    layers: list[Layer] = field(default_factory=list)
    other_branches: list[str] = field(default_factory=list)
    """Vectors that are joined to the layers' outputs, and come from no layer."""
    operators: set[str] = field(default_factory=set)
    """The kinds of node on the way."""

    def has_any(self, operators: frozenset[str]) -> bool:
        """Return whether a node of any of these kinds is on the way."""
        return not self.operators.isdisjoint(operators)


def tail_behind(graph: TracedGraph, output: str, holds_scores: bool) -> Tail:
    """Walk back along each branch, until a layer or a node that never follows a last layer.

    Args:
        graph: The network.
        output: Where the walk starts.
        holds_scores: Whether that is known to hold class scores. A layer must then lie behind it,
            so the walk goes through any operation on vectors.

    Raises:
        ModelError: A node on the way could hide a layer.
    """
    tail = Tail()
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
        if node.op_type in _CONVOLUTIONS | _PRODUCTS and len(signals) == 1:
            tail.layers.append(Layer(graph, node))
        elif _can_follow_last_layer(graph, node, holds_scores, pooled=tail.has_any(POOLS)):
            tail.operators.add(_float_operator(node))
            joins_branches = len(signals) > 1
            for name in reversed(signals):
                waiting.append((name, name if joins_branches else branch))
        elif node.domain not in _KNOWN_DOMAINS or node.op_type in _CONTROL_FLOW:
            raise no_last_layer_error(node)
        else:
            tail.other_branches.append(branch)
    return tail


def no_last_layer_error(node: NodeProto) -> ModelError:
    """Return the error for a node behind which no layer can be found."""
    return ModelError(
        f"{option('new_head', True)} cannot find the last layer behind {node_title(node)}, and a "
        "head that was fitted on old class scores would see little. Export the network up to its "
        "pooled features, and give that file."
    )


def _can_follow_last_layer(
    graph: TracedGraph, node: NodeProto, holds_scores: bool, pooled: bool
) -> bool:
    """Return whether the node can stand between a last layer and the output.

    `pooled` says whether a pool has been met between this node and the output.
    """
    operator = _float_operator(node)
    signals = graph.signals(node)
    if len(signals) == 1 and operator in SCORE_READERS | POOLS | LINEAR_STEPS | SQUASHES:
        return True
    if operator == "BatchNormalization" and not pooled:
        return True
    if operator == "Relu" and pooled:  # SqueezeNet rectifies its class maps.
        return True
    if operator in _JOINS_AND_SPLITS or (holds_scores and not node.domain):
        return bool(signals) and all(graph.is_vector(name) for name in signals)
    return False


def _float_operator(node: NodeProto) -> str:
    return str(node.op_type).removeprefix("QLinear")
