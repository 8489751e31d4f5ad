"""Find the last linear layer of a classifier, and the features that feed it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from demur.errors import ModelError
from demur.graph.editing import Nodes, attributes_of, probe, varying_tensors

_LINKS = frozenset({"Softmax", "LogSoftmax", "Sigmoid"})
LINEAR_OPERATORS = frozenset({"Gemm", "MatMul", "Conv"})
# Averaging commutes with a linear layer, so it may come on either side of one.
_TRANSPARENT = frozenset(
    {"Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
    | {"GlobalAveragePool", "AveragePool", "ReduceMean"}
)


@dataclass(frozen=True)
class Head:
    """logits = weights @ [features, 1]."""

    source: str
    """The tensor that the layer reads."""
    convolutional: bool
    logits: str
    weights: NDArray[np.float32]

    def features(self, nodes: Nodes) -> str:
        """Add the nodes that make `source` a matrix, with a row for each image."""
        pooled = nodes.add("GlobalAveragePool", self.source) if self.convolutional else self.source
        return nodes.add("Flatten", pooled)


def find_head(model: ModelProto, batch: NDArray[np.uint8]) -> Head:
    """Walk back from the first output. `batch` is any input, needed to evaluate the weights."""
    producers = {name: node for node in model.graph.node for name in node.output}
    varying = varying_tensors(model)
    tensor = logits = model.graph.output[0].name
    biases: list[str] = []
    while (node := producers[tensor]).op_type not in LINEAR_OPERATORS:
        live = [name for name in node.input if name in varying]
        if node.op_type == "Add" and len(live) == 1:
            biases += set(node.input) - varying
        elif node.op_type in _LINKS or (node.op_type == "Log" and not biases):
            logits, biases = live[0], []
        elif node.op_type not in _TRANSPARENT or live[0] not in producers:
            raise _no_head(node)
        tensor = live[0]
    source, *parameters = filter(None, node.input)
    if not varying.isdisjoint(parameters):
        raise _no_head(node)
    matrix, *offsets = _constants(model, [*parameters, *biases], batch)
    attributes = attributes_of(node)
    if node.op_type == "Conv":
        if matrix[0, 0].size > 1 or attributes.get("group", 1) > 1:
            raise _no_head(node)
        matrix = matrix.reshape(len(matrix), -1)
    elif not attributes.get("transB"):
        matrix = matrix.T
    if len(parameters) == 2:
        offsets[0] = offsets[0] * attributes.get("beta", 1)
    bias = sum((offset.ravel() for offset in offsets), np.zeros(len(matrix)))
    weights = np.column_stack([matrix * attributes.get("alpha", 1), bias]).astype(np.float32)
    return Head(source, node.op_type == "Conv", logits, weights)


def _constants(model: ModelProto, names: list[str], batch: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """Exporters wrap weights in transposes and casts, so let the runtime work them out."""
    size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 1
    return probe(model, names, np.resize(batch, (size, *batch.shape[1:])))


def _no_head(node: NodeProto) -> ModelError:
    return ModelError(
        f"The network's output comes through {node.op_type} node {node.name or node.output[0]!r}, "
        "not from a linear layer with fixed weights. Export the network up to its logits."
    )
