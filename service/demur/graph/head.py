"""Find the last linear layer of a classifier, and the features that feed it."""

import logging
import re
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from demur.errors import ModelError
from demur.graph.affine import AffineMap, Features, NotAffineError, affine_map_behind
from demur.graph.operators import AVERAGES, LINEAR_OPERATORS, LINK_FUNCTIONS, RESHAPES
from demur.graph.tracing import TracedGraph
from demur.graph.wiring import needed_for, node_title, output_names
from demur.system.spelling import option

_ANSWER_NAME = re.compile("logit|prob|score", re.IGNORECASE)

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Head:
    """A network's last linear layer: logits = weights @ [features, 1]."""

    features: tuple[Features, ...]
    """They lie side by side, where the network joins several layers."""
    logits: str
    weights: NDArray[np.float32]
    stands_in_for: NodeProto | None = None
    """The node that is not linear, if the head is only an identity layer on the logits."""


def find_head(model: ModelProto, batch: NDArray[np.uint8], gives_logits: bool = False) -> Head:
    """Return the linear layer behind the output that most likely holds the answer.

    Args:
        model: A network that takes pixels.
        batch: Any images that the network can run on.
        gives_logits: Whether the output is known to hold class scores, and not features.

    Raises:
        ModelError: If no output comes from a linear layer with fixed weights, or from a softmax.
    """
    graph = TracedGraph(model, batch)
    outputs = output_names(model)
    errors = []
    for output in _likeliest_first(model, outputs):
        try:
            head = _head_behind(graph, output, gives_logits)
        except ModelError as error:
            errors.append(error)
            continue
        if len(outputs) > 1:
            log.warning("Of the outputs %s, %r is taken as the answer.", outputs, output)
        return head
    raise errors[0]


def sigmoid_after(model: ModelProto, head: Head) -> NodeProto | None:
    """Return a sigmoid that reads the head's logits on the way to any output, if there is one."""
    reached = {head.logits}
    # An output of logits may be a copy of the tensor that the sigmoid reads.
    for node in reversed(model.graph.node):
        if node.op_type in RESHAPES and node.output[0] in reached:
            reached.add(node.input[0])
    for node in needed_for(output_names(model), model.graph.node):
        if reached.isdisjoint(node.input):
            continue
        if node.op_type == "Sigmoid":
            return node
        if node.op_type not in LINEAR_OPERATORS and node.op_type != "Shape":
            reached.update(node.output)
    return None


def _likeliest_first(model: ModelProto, outputs: list[str]) -> list[str]:
    """Order outputs by name, and then by depth, since an answer comes after embeddings."""
    depths = {name: depth for depth, node in enumerate(model.graph.node) for name in node.output}
    deepest_first = sorted(outputs, key=lambda name: depths.get(name, -1), reverse=True)
    named_as_answers = [name for name in deepest_first if _ANSWER_NAME.search(name)]
    others = [name for name in deepest_first if name not in named_as_answers]
    return named_as_answers + others


def _head_behind(graph: TracedGraph, output: str, gives_logits: bool) -> Head:
    logits = _logits_behind(graph, output)
    if not graph.is_vector(logits):
        raise ModelError(
            f"The network gives each image an array shaped {graph.value(logits).shape[1:]}, as a "
            "detector or a segmenter does, and not one score for each class. Export a classifier, "
            f"or the network up to its pooled features and use {option('new_head', True)}."
        )
    try:
        found = affine_map_behind(graph, logits)
    except NotAffineError as error:
        is_behind_link = logits != output
        if not (gives_logits or is_behind_link or error.reads_class_maps):
            raise _no_head(error.node) from error
        identity = AffineMap.identity(logits, graph.width(logits))
        return replace(_as_head(identity, logits), stands_in_for=error.node)
    return _as_head(found, logits)


def _as_head(found: AffineMap, logits: str) -> Head:
    weights = np.column_stack([*found.matrices.values(), found.bias]).astype(np.float32)
    return Head(tuple(found.matrices), logits, weights)


def _logits_behind(graph: TracedGraph, output: str) -> str:
    """Return what the first of the link functions before an output reads, or else the output."""
    logits = output
    changes_answer = None
    node = graph.producers.get(output)
    while node is not None:
        signals = graph.signals(node)
        if _is_link_function(graph, node):
            if changes_answer is not None:
                raise _no_head(changes_answer)
            logits = signals[0]
        elif _joins_complement(graph, node):
            signals = signals[1:]
        elif len(signals) != 1:
            break
        elif node.op_type in ("Add", "Sub", "Mul", "Div"):
            if not _keeps_order(graph, node):
                changes_answer = node
        elif node.op_type not in RESHAPES | AVERAGES:
            break
        node = graph.producers.get(signals[0])
    return logits


def _is_link_function(graph: TracedGraph, node: NodeProto) -> bool:
    if node.op_type in ("Log", "Exp"):
        previous = graph.producers.get(node.input[0])
        undone = LINK_FUNCTIONS if node.op_type == "Log" else {"LogSoftmax"}
        return previous is not None and previous.op_type in undone
    return node.op_type in LINK_FUNCTIONS


def _joins_complement(graph: TracedGraph, node: NodeProto) -> bool:
    """Return whether a node writes [1 − p, p], as scikit-learn's classifiers of two classes do."""
    if node.op_type != "Concat" or len(graph.signals(node)) != 2:
        return False
    complement, probability = node.input[:2]
    subtraction = graph.producers.get(complement)
    if subtraction is None or subtraction.op_type != "Sub" or subtraction.input[1] != probability:
        return False
    return bool(np.all(graph.value(subtraction.input[0]) == 1))


def _keeps_order(graph: TracedGraph, node: NodeProto) -> bool:
    """Return whether arithmetic treats all probabilities alike, and does not turn them round."""
    (signal,) = graph.signals(node)
    if node.op_type in ("Sub", "Div") and node.input[0] != signal:
        return False
    (name,) = set(node.input) - {signal}
    constant = graph.value(name).astype(float)
    is_positive = node.op_type in ("Add", "Sub") or constant.min() > 0
    return bool(is_positive and np.ptp(constant) == 0)


def _no_head(node: NodeProto) -> ModelError:
    return ModelError(
        f"The network's output comes through {node_title(node)}, not from a linear layer with "
        "fixed weights. Export the network up to its logits, or use it as a backbone with "
        f"{option('new_head', True)}."
    )
