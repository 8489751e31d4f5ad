"""Look up what a graph's nodes are, and how they are connected. Nothing here changes a graph."""

from collections.abc import Iterator, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper


def producers_of(model: ModelProto) -> dict[str, NodeProto]:
    """Return the node that writes each tensor. Inputs and weights have none."""
    return {name: node for node in model.graph.node for name in node.output}


def output_names(model: ModelProto) -> list[str]:
    """Return the names of the model's outputs, in order."""
    return [output.name for output in model.graph.output]


def inputs_of(node: NodeProto) -> Iterator[str]:
    """Yield the node's inputs, and those that its branches and loop bodies read."""
    for name in node.input:
        if name:  # An optional input that is left out has an empty name.
            yield name
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inputs_of(inner)


def varying_tensors(model: ModelProto) -> set[str]:
    """Return the names of the tensors that depend on the image's content."""
    varying = {model.graph.input[0].name}
    for node in model.graph.node:
        if node.op_type in ("Shape", "Size"):
            continue
        # Of its second input, CastLike reads only the type.
        read = node.input[:1] if node.op_type == "CastLike" else inputs_of(node)
        if not varying.isdisjoint(read):
            varying.update(name for name in node.output if name)
    return varying


def needed_for(outputs: Sequence[str], nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Return the nodes that some tensors depend on, in their order."""
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(inputs_of(node))
    return kept[::-1]


def attributes_of(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes as Python values."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def constant_tensors(model: ModelProto) -> dict[str, TensorProto]:
    """Return the weights, and the values of the Constant nodes, by name."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Constant":
            attributes = attributes_of(node)
            if "value" in attributes:
                constants[node.output[0]] = attributes["value"]
    return constants


def node_title(node: NodeProto) -> str:
    """Name a node for a message. One of demur's copies goes by its original's name."""
    name = node.doc_string if node.name.startswith("demur/") else node.name
    return f"{node.op_type} node {name or node.output[0]!r}"
