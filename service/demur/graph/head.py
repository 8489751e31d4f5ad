"""Find the last linear layer of a classifier, and the features that feed it."""

import logging
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from demur.errors import ModelError
from demur.graph.editing import Nodes, probe
from demur.graph.inputs import fixed_batch_size, resized_batch
from demur.graph.operators import AVERAGES, LINEAR_OPERATORS, LINK_FUNCTIONS, RESHAPES
from demur.graph.wiring import (
    attributes_of,
    needed_for,
    node_title,
    output_names,
    producers_of,
    varying_tensors,
)
from demur.system.spelling import option

_ANSWER_NAME = re.compile("logit|prob|score", re.IGNORECASE)

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Head:
    """A network's last linear layer: logits = weights @ [features, 1]."""

    source: str
    """The tensor that the layer reads."""
    convolutional: bool
    logits: str
    weights: NDArray[np.float32]
    layer_output: str = ""
    """The tensor that the layer writes, if the network has the layer."""

    def features(self, nodes: Nodes) -> str:
        """Add the nodes that make `source` a matrix, with a row for each image."""
        tensor = self.source
        if self.convolutional:
            tensor = nodes.add("GlobalAveragePool", tensor)
        return nodes.add("Flatten", tensor)


@dataclass(frozen=True)
class _AffineStep:
    """A node that adds, subtracts, multiplies by or divides by a constant."""

    node: NodeProto
    constant: str


def find_head(model: ModelProto, batch: NDArray[np.uint8]) -> Head:
    """Return the linear layer behind the output that most likely holds the answer.

    Args:
        model: A network that takes pixels.
        batch: Any images that the network can run on.

    Raises:
        ModelError: If no output comes from a linear layer with fixed weights.
    """
    outputs = output_names(model)
    errors = []
    for output in _likeliest_first(model, outputs):
        try:
            head = _head_behind(model, output, batch)
        except ModelError as error:
            errors.append(error)
            continue
        if len(outputs) > 1:
            log.warning("Of the outputs %s, %r is taken as the answer.", outputs, output)
        return head
    raise errors[0]


def sigmoid_after(model: ModelProto, head: Head) -> NodeProto | None:
    """Return a sigmoid that reads the head's logits on the way to any output, if there is one."""
    reached = {head.layer_output or head.logits}
    for node in needed_for(output_names(model), model.graph.node):
        if reached.isdisjoint(node.input):
            continue
        if node.op_type == "Sigmoid":
            return node
        if node.op_type not in LINEAR_OPERATORS and node.op_type != "Shape":
            reached.update(node.output)
    return None


def linear_weights(
    model: ModelProto, node: NodeProto, batch: NDArray[np.uint8]
) -> NDArray[np.float32]:
    """Return a linear layer's weights as [outputs, inputs + 1], with the bias last.

    Raises:
        ModelError: If the node is a convolution with a window or with groups.
    """
    parameters = [name for name in node.input[1:] if name]
    matrix, *biases = _constant_values(model, parameters, batch)
    attributes = attributes_of(node)
    if node.op_type == "Conv":
        has_window = matrix[0, 0].size > 1
        if has_window or attributes.get("group", 1) > 1:
            raise _no_head(node)
        matrix = matrix.reshape(len(matrix), -1)
    elif not attributes.get("transB"):
        matrix = matrix.T

    # Gemm computes alpha × input @ matrix + beta × bias.
    matrix = matrix * attributes.get("alpha", 1)
    bias = np.zeros(len(matrix))
    if biases:
        bias = bias + biases[0].ravel() * attributes.get("beta", 1)
    return np.column_stack([matrix, bias]).astype(np.float32)


def _likeliest_first(model: ModelProto, outputs: list[str]) -> list[str]:
    """Order outputs by name, and then by depth, since an answer comes after embeddings."""
    depths = {name: depth for depth, node in enumerate(model.graph.node) for name in node.output}
    deepest_first = sorted(outputs, key=lambda name: depths.get(name, -1), reverse=True)
    named_as_answers = [name for name in deepest_first if _ANSWER_NAME.search(name)]
    others = [name for name in deepest_first if name not in named_as_answers]
    return named_as_answers + others


def _head_behind(model: ModelProto, output: str, batch: NDArray[np.uint8]) -> Head:
    """Walk back from an output to a linear layer, and fold the arithmetic between into it."""
    producers = producers_of(model)
    varying = varying_tensors(model)
    logits = output
    steps: list[_AffineStep] = []
    pooled = False

    node = producers[output]
    while node.op_type not in LINEAR_OPERATORS:
        signals = [name for name in node.input if name in varying]
        if not signals or signals[0] not in producers:
            raise _no_head(node)
        previous = producers[signals[0]]

        if _is_link_function(node, previous):
            _check_order_is_kept(model, steps, batch)
            logits = signals[0]
            steps = []
        elif _is_affine(node, signals):
            (constant,) = set(node.input) - varying
            steps.append(_AffineStep(node, constant))
        elif node.op_type in AVERAGES:
            # Averaging commutes with a linear layer, so it may come on either side of one.
            pooled = True
        elif node.op_type == "Relu" and pooled and previous.op_type == "Conv":
            # SqueezeNet rectifies its class maps before pooling, so no linear layer comes last.
            return _identity_head(model, logits, batch)
        elif node.op_type not in RESHAPES:
            raise _no_head(node)
        node = previous

    if not varying.isdisjoint(node.input[1:]):
        raise _no_head(node)
    weights = linear_weights(model, node, batch)
    for step in reversed(steps):
        (constant_value,) = _constant_values(model, [step.constant], batch)
        _fold_into(weights, step.node.op_type, constant_value)
    return Head(
        source=node.input[0],
        convolutional=node.op_type == "Conv",
        logits=logits,
        weights=weights,
        layer_output=node.output[0],
    )


def _is_link_function(node: NodeProto, previous: NodeProto) -> bool:
    if node.op_type == "Log":
        return previous.op_type in LINK_FUNCTIONS
    return node.op_type in LINK_FUNCTIONS


def _is_affine(node: NodeProto, signals: list[str]) -> bool:
    if node.op_type in ("Sub", "Div"):
        return signals == node.input[:1]
    return node.op_type in ("Add", "Mul") and len(signals) == 1


def _check_order_is_kept(
    model: ModelProto, steps: list[_AffineStep], batch: NDArray[np.uint8]
) -> None:
    """Refuse arithmetic on probabilities that turns the answer round, such as 1 − p."""
    for step in steps:
        if step.node.op_type in ("Mul", "Div"):
            (factors,) = _constant_values(model, [step.constant], batch)
            if factors.min() < 0:
                raise _no_head(step.node)


def _fold_into(weights: NDArray[np.float32], operator: str, constant: NDArray[Any]) -> None:
    """Change the weights, in place, so that the layer also does the arithmetic after it."""
    if operator == "Add":
        weights[:, -1] += constant.ravel()
    elif operator == "Sub":
        weights[:, -1] -= constant.ravel()
    elif operator == "Mul":
        weights *= constant.reshape(-1, 1)
    else:
        weights *= constant.reshape(-1, 1) ** -1


def _identity_head(model: ModelProto, tensor: str, batch: NDArray[np.uint8]) -> Head:
    """Return a head that takes a tensor's values as both the features and the logits."""
    (values,) = probe(model, [tensor], batch)
    if values.ndim < 2 or values[0].size != values.shape[1]:
        raise ModelError(f"The network must end in pooled features, not in {values.shape[1:]}.")
    width = values.shape[1]
    weights = np.eye(width, width + 1, dtype=np.float32)
    return Head(source=tensor, convolutional=False, logits=tensor, weights=weights)


def _constant_values(
    model: ModelProto, names: list[str], batch: NDArray[np.uint8]
) -> list[NDArray[Any]]:
    """Have the runtime work out constants, since exporters wrap them in transposes and casts."""
    size = fixed_batch_size(model) or 1
    return probe(model, names, resized_batch(batch, size))


def _no_head(node: NodeProto) -> ModelError:
    return ModelError(
        f"The network's output comes through {node_title(node)}, "
        "not from a linear layer with fixed weights. Export the float network up to its logits, "
        f"or fit a layer to its output with {option('new_head', True)}."
    )
