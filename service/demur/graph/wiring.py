"""Look up how a graph's nodes are connected."""

from onnx import ModelProto, NodeProto


def producers_of(model: ModelProto) -> dict[str, NodeProto]:
    """Return the node that writes each tensor. Inputs and weights have none."""
    return {name: node for node in model.graph.node for name in node.output}


def output_names(model: ModelProto) -> list[str]:
    """Return the names of the model's outputs, in order."""
    return [output.name for output in model.graph.output]
