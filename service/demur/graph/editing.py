"""The small steps that graph edits are made of."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from demur.runtime.session import Session


class Nodes:
    """New nodes, with names that cannot collide with the network's."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self.made: list[NodeProto] = []

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"demur/{self._scope}/{len(self.made)}"
        self.made.append(helper.make_node(operator, inputs, [output or name], name, **attributes))
        return output or name

    def repeat(self, node: NodeProto, inputs: Sequence[str], **attributes: Any) -> list[str]:
        """The same operation on other inputs. Returns its outputs."""
        name = f"demur/{self._scope}/{len(self.made)}"
        outputs = [old and f"{name}/{index}" for index, old in enumerate(node.output)]
        copy = helper.make_node(
            node.op_type, inputs, outputs, name, None, node.domain, **attributes
        )
        copy.attribute.extend(old for old in node.attribute if old.name not in attributes)
        self.made.append(copy)
        return outputs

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
        # Of its second input, CastLike reads only the type.
        read = node.input[:1] if node.op_type == "CastLike" else inputs_of(node)
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(read):
            varying.update(filter(None, node.output))
    return varying


def needed_for(outputs: Sequence[str], nodes: Sequence[NodeProto]) -> list[NodeProto]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(inputs_of(node))
    return kept[::-1]


def cut(model: ModelProto, outputs: Sequence[str], added: Sequence[NodeProto] = ()) -> ModelProto:
    """A copy that computes `outputs` and nothing else."""
    kept = needed_for(outputs, [*model.graph.node, *added])
    needed = {*outputs, *(name for node in kept for name in inputs_of(node))}
    graph = helper.make_graph(
        kept,
        model.graph.name,
        model.graph.input,
        [ValueInfoProto(name=name) for name in outputs],
        [weights for weights in model.graph.initializer if weights.name in needed],
    )
    return helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
    )


def addition(
    nodes: Sequence[NodeProto], inputs: Sequence[ValueInfoProto], outputs: Sequence[str]
) -> ModelProto:
    """More of a graph, which may read its tensors and weights.

    Protobuf merges messages that are joined end to end, so the bytes of a model and then those of
    an addition are a whole model, and no weights are stored twice.
    """
    ends = [ValueInfoProto(name=name) for name in outputs]
    return ModelProto(graph=GraphProto(node=needed_for(outputs, nodes), input=inputs, output=ends))


def probe(model: ModelProto, names: Sequence[str], *inputs: NDArray[Any]) -> list[NDArray[Any]]:
    """The values that the named tensors take for a batch."""
    outputs = Session(cut(model, names).SerializeToString()).run(*inputs)
    return [outputs[name] for name in names]


def shapes_of(
    model: ModelProto, names: Sequence[str], *inputs: NDArray[Any]
) -> dict[str, tuple[int, ...]]:
    nodes = Nodes("shapes")
    outputs = [nodes.add("Shape", name) for name in names]
    shapes = Session(cut(model, outputs, nodes.made).SerializeToString()).run(*inputs)
    pairs = zip(names, outputs, strict=True)
    return {name: tuple(shapes[output].tolist()) for name, output in pairs}


def node_title(node: NodeProto) -> str:
    """One of demur's copies goes by its original's name."""
    name = node.doc_string if node.name.startswith("demur/") else node.name
    name = name or node.output[0]
    return f"{node.op_type} node {name!r}"


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
