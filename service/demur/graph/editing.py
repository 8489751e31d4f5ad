"""The small steps that graph edits are made of."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper

from demur.graph.runner import Runner


class Nodes:
    """New nodes, with names that cannot collide with the network's."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self.made: list[NodeProto] = []

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"demur/{self._scope}/{len(self.made)}"
        self.made.append(helper.make_node(operator, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, values: Any, dtype: type[np.generic], output: str | None = None) -> str:
        return self.add(
            "Constant", output=output, value=numpy_helper.from_array(np.asarray(values, dtype))
        )


def copied(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def replace_all(field: Any, items: Sequence[Any]) -> None:
    """Protobuf's repeated fields cannot be assigned to."""
    items = list(items)
    del field[:]
    field.extend(items)


def inputs_of(node: NodeProto) -> Iterator[str]:
    """The node's inputs, with those that its branches and loop bodies read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inputs_of(inner)


def varying_tensors(model: ModelProto) -> set[str]:
    """The tensors that depend on the image's content."""
    varying = {model.graph.input[0].name}
    for node in model.graph.node:
        if node.op_type != "Shape" and not varying.isdisjoint(inputs_of(node)):
            varying.update(node.output)
    return varying


def cut(model: ModelProto, outputs: Sequence[str], added: Sequence[NodeProto] = ()) -> ModelProto:
    """A copy that computes `outputs` and nothing else."""
    needed, kept = set(outputs), []
    for node in reversed([*model.graph.node, *added]):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(inputs_of(node))
    graph = helper.make_graph(
        kept[::-1],
        model.graph.name,
        model.graph.input,
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [weights for weights in model.graph.initializer if weights.name in needed],
    )
    return helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
    )


def probe(model: ModelProto, names: Sequence[str], batch: NDArray[Any]) -> list[NDArray[Any]]:
    """The values that the named tensors take for a batch."""
    return Runner(cut(model, names).SerializeToString()).run(batch)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
