"""Find the last linear layer of a classifier, and the features that feed it."""

import logging
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from demur.errors import ModelError
from demur.graph.editing import Nodes, attributes_of, needed_for, node_title, probe, varying_tensors

LINEAR_OPERATORS = frozenset({"Gemm", "MatMul", "Conv"})
_LINKS = frozenset({"Softmax", "LogSoftmax", "Sigmoid"})
# Averaging commutes with a linear layer, so it may come on either side of one.
_POOLS = frozenset({"GlobalAveragePool", "AveragePool", "ReduceMean"})
_RESHAPES = frozenset(
    {"Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
)

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Head:
    """logits = weights @ [features, 1]."""

    source: str
    """The tensor that the layer reads."""
    convolutional: bool
    logits: str
    weights: NDArray[np.float32]
    layer_output: str = ""
    """The tensor that the layer writes, if the network has the layer."""

    def features(self, nodes: Nodes) -> str:
        """Add the nodes that make `source` a matrix, with a row for each image."""
        pooled = nodes.add("GlobalAveragePool", self.source) if self.convolutional else self.source
        return nodes.add("Flatten", pooled)


def find_head(model: ModelProto, batch: NDArray[np.uint8]) -> Head:
    """`batch` is any input. Of several outputs, the answer comes after embeddings."""
    place = {name: index for index, node in enumerate(model.graph.node) for name in node.output}

    def merit(name: str) -> tuple[bool, int]:
        return bool(re.search("logit|prob|score", name, re.IGNORECASE)), place.get(name, -1)

    outputs, faults = [output.name for output in model.graph.output], []
    for output in sorted(outputs, key=merit, reverse=True):
        try:
            head = _head_of(model, output, batch)
        except ModelError as fault:
            faults.append(fault)
        else:
            if len(outputs) > 1:
                log.warning("Of the outputs %s, %r is taken as the answer.", outputs, output)
            return head
    raise faults[0]


def sigmoid_after(model: ModelProto, head: Head) -> NodeProto | None:
    """A sigmoid that reads the head's logits, on the way to any of the outputs."""
    reached = {head.layer_output or head.logits}
    for node in needed_for([output.name for output in model.graph.output], model.graph.node):
        if reached.isdisjoint(node.input) or node.op_type in {*LINEAR_OPERATORS, "Shape"}:
            continue
        if node.op_type == "Sigmoid":
            return node
        reached.update(node.output)
    return None


def identity_head(model: ModelProto, tensor: str, batch: NDArray[np.uint8]) -> Head:
    """Take a tensor's values as features that are their own logits."""
    (values,) = probe(model, [tensor], batch)
    if values.ndim < 2 or values[0].size != values.shape[1]:
        raise ModelError(f"The network must end in pooled features, not in {values.shape[1:]}.")
    width = values.shape[1]
    return Head(tensor, False, tensor, np.eye(width, width + 1, dtype=np.float32))


def _head_of(model: ModelProto, output: str, batch: NDArray[np.uint8]) -> Head:
    producers = {name: node for node in model.graph.node for name in node.output}
    varying = varying_tensors(model)
    logits, pooled = output, False
    node, arithmetic = producers[output], list[NodeProto]()
    while node.op_type not in LINEAR_OPERATORS:
        live = [name for name in node.input if name in varying]
        before = producers.get(live[0]) if live else None
        if before is None:
            raise _no_head(node)
        if node.op_type in _LINKS or (node.op_type == "Log" and before.op_type in _LINKS):
            for step in arithmetic:  # Such as 1 − p, which turns the answer round.
                if (
                    step.op_type in ("Mul", "Div")
                    and _operand(model, step, varying, batch).min() < 0
                ):
                    raise _no_head(step)
            logits, arithmetic = live[0], []
        elif _is_affine(node, live):
            arithmetic.append(node)
        elif node.op_type == "Relu" and pooled and before.op_type == "Conv":
            # SqueezeNet rectifies its class maps before pooling, so no linear layer comes last.
            return identity_head(model, logits, batch)
        elif node.op_type not in _POOLS | _RESHAPES:
            raise _no_head(node)
        node, pooled = before, pooled or node.op_type in _POOLS
    if not varying.isdisjoint(node.input[1:]):
        raise _no_head(node)
    weights = linear_weights(model, node, batch)
    for step in reversed(arithmetic):
        value = _operand(model, step, varying, batch)
        if step.op_type in ("Add", "Sub"):
            weights[:, -1] += value.ravel() * (1 if step.op_type == "Add" else -1)
        else:
            weights *= value.reshape(-1, 1) ** (1 if step.op_type == "Mul" else -1)
    return Head(node.input[0], node.op_type == "Conv", logits, weights, node.output[0])


def _is_affine(node: NodeProto, live: list[str]) -> bool:
    if node.op_type in ("Sub", "Div"):
        return live == node.input[:1]
    return node.op_type in ("Add", "Mul") and len(live) == 1


def linear_weights(
    model: ModelProto, node: NodeProto, batch: NDArray[np.uint8]
) -> NDArray[np.float32]:
    """[outputs, inputs + 1], with the bias last."""
    matrix, *bias = _constants(model, list(filter(None, node.input[1:])), batch)
    attributes = attributes_of(node)
    if node.op_type == "Conv":
        if matrix[0, 0].size > 1 or attributes.get("group", 1) > 1:
            raise _no_head(node)
        matrix = matrix.reshape(len(matrix), -1)
    elif not attributes.get("transB"):
        matrix = matrix.T
    offsets = np.zeros(len(matrix)) + (bias[0].ravel() * attributes.get("beta", 1) if bias else 0)
    return np.column_stack([matrix * attributes.get("alpha", 1), offsets]).astype(np.float32)


def _operand(
    model: ModelProto, node: NodeProto, varying: set[str], batch: NDArray[np.uint8]
) -> NDArray[Any]:
    return _constants(model, list(set(node.input) - varying), batch)[0]


def _constants(model: ModelProto, names: list[str], batch: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """Exporters wrap weights in transposes and casts, so let the runtime work them out."""
    size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 1
    return probe(model, names, np.resize(batch, (size, *batch.shape[1:])))


def _no_head(node: NodeProto) -> ModelError:
    return ModelError(
        f"The network's output comes through {node_title(node)}, "
        "not from a linear layer with fixed weights. Export the float network up to its logits, "
        "or fit a layer to its output with --new-head."
    )
