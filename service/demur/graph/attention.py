"""Drop the steps of a converted attention layer that do nothing for images.

torch writes every attention layer as if it had a mask, which might hide a whole row. That costs a
vision transformer about a twentieth of its time.
"""

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from demur.graph.editing import copied, probe, replace_all
from demur.graph.wiring import needed_for, output_names, producers_of, varying_tensors


def without_idle_masks(model: ModelProto, batch: NDArray[np.uint8]) -> ModelProto:
    """Return a network without masks that hide nothing, or their guards against empty rows."""
    if not any(node.op_type == "IsNaN" for node in model.graph.node):
        return model
    result = copied(model)
    _skip_empty_masks(result, batch)
    _skip_guards(result)
    replace_all(result.graph.node, needed_for(output_names(result), result.graph.node))
    return result


def _skip_empty_masks(model: ModelProto, batch: NDArray[np.uint8]) -> None:
    producers = producers_of(model)
    varying = varying_tensors(model)
    masked = []
    for node in model.graph.node:
        addition = producers.get(node.input[0]) if node.op_type == "Softmax" else None
        if addition is not None and addition.op_type == "Add" and addition.input[1] not in varying:
            scores, mask = addition.input
            masked.append((node, scores, mask))
    if not masked:
        return

    names = sorted({mask for _, _, mask in masked})
    values = dict(zip(names, probe(model, names, batch), strict=True))
    for softmax, scores, mask in masked:
        if not values[mask].any():
            softmax.input[0] = scores


def _skip_guards(model: ModelProto) -> None:
    producers = producers_of(model)
    guarded = {
        node.output[0]: node.input[2]
        for node in model.graph.node
        if _is_idle_guard(node, producers)
    }
    for node in model.graph.node:
        node.input[:] = [guarded.get(name, name) for name in node.input]


def _is_idle_guard(node: NodeProto, producers: dict[str, NodeProto]) -> bool:
    """Return whether a node is Where(IsNaN(p), 0, p), for p the softmax of an unmasked product."""
    if node.op_type != "Where":
        return False
    condition, _, weights = node.input
    test = producers.get(condition)
    softmax = producers.get(weights)
    if test is None or test.op_type != "IsNaN" or test.input[0] != weights:
        return False
    if softmax is None or softmax.op_type != "Softmax":
        return False
    scores = producers.get(softmax.input[0])
    return scores is not None and scores.op_type == "MatMul"
