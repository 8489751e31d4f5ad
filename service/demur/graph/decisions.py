"""See through the nodes that turn class scores into a label, a ranking or a map by name."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from demur.errors import ModelError
from demur.graph.editing import copied, replace_all
from demur.graph.operators import RESHAPES
from demur.graph.wiring import (
    attributes_of,
    constant_tensors,
    output_names,
    producers_of,
    varying_tensors,
)

_LOOKUPS = frozenset({"Gather", "ArrayFeatureExtractor"})
"""Their first input is a table, and their second holds places in it."""
_RENAMINGS = frozenset({"CategoryMapper", "LabelEncoder"})


def with_scores_as_outputs(model: ModelProto) -> ModelProto:
    """Return the model with each output that is read off class scores replaced by those scores.

    An output that does not depend on the image, such as a table of names, is left out.
    """
    varying = varying_tensors(model)
    answers = [name for name in output_names(model) if name in varying]
    if not answers:
        raise ModelError("No output of the network depends on the image: export it again.")
    outputs = []
    for output in answers:
        steps = _decision_steps(model, output)
        outputs.append(steps[-1].input[0] if steps else output)
    if outputs == output_names(model):
        return model
    result = copied(model)
    replace_all(result.graph.output, [ValueInfoProto(name=name) for name in dict.fromkeys(outputs)])
    return result


def class_names_in(model: ModelProto) -> list[str] | None:
    """Return the names that the graph itself gives to its classes, if it does."""
    for output in output_names(model):
        for node in _decision_steps(model, output):
            names = _names_in(model, node)
            if names:
                return [name.decode() if isinstance(name, bytes) else str(name) for name in names]
    return None


def _decision_steps(model: ModelProto, output: str) -> list[NodeProto]:
    """Return the nodes from an output back to the one that reads the scores, if there is one."""
    producers = producers_of(model)
    constants = constant_tensors(model)
    steps = []
    node = producers.get(output)
    while node is not None:
        steps.append(node)
        if _reads_scores(node):
            return steps
        if node.op_type in _LOOKUPS and node.input[0] in constants:
            node = producers.get(node.input[1])
        elif node.op_type in RESHAPES | _RENAMINGS:
            node = producers.get(node.input[0])
        else:
            break
    return []


def _reads_scores(node: NodeProto) -> bool:
    if node.op_type == "TopK":
        return bool(attributes_of(node).get("largest", 1))
    return node.op_type in ("ArgMax", "ZipMap")


def _names_in(model: ModelProto, node: NodeProto) -> list[bytes | str | int]:
    """Return the labels that a node gives to the places 0, 1, 2 and so on."""
    attributes = attributes_of(node)
    if node.op_type == "ZipMap":
        return list(attributes.get("classlabels_strings") or attributes["classlabels_int64s"])
    if node.op_type in _LOOKUPS:
        table = constant_tensors(model)[node.input[0]]
        if table.data_type in (TensorProto.STRING, TensorProto.INT32, TensorProto.INT64):
            return list(np.ravel(numpy_helper.to_array(table)).tolist())
    if node.op_type in _RENAMINGS:
        places = attributes.get("cats_int64s") or attributes.get("keys_int64s") or []
        names = attributes.get("cats_strings") or attributes.get("values_strings") or []
        if sorted(places) == list(range(len(names))):
            return [name for _, name in sorted(zip(places, names, strict=True))]
    return []
