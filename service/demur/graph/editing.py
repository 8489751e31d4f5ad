"""The small steps that graph edits are made of."""

import graphlib
import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from demur.errors import ModelError
from demur.graph.wiring import inputs_of, needed_for
from demur.runtime.session import Session


class Nodes:
    """New nodes, with names that cannot collide with the network's.

    Args:
        scope: A name that no other set of new nodes in the same graph has.
    """

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self.made: list[NodeProto] = []

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        name = self._next_name()
        output = output or name
        self.made.append(helper.make_node(operator, inputs, [output], name, **attributes))
        return output

    def repeat(self, node: NodeProto, inputs: Sequence[str], **attributes: Any) -> list[str]:
        """Add the same operation on other inputs, and return its outputs' names.

        Args:
            node: The node to copy.
            inputs: The copy's.
            attributes: Any that are to differ from the original's.
        """
        name = self._next_name()
        # An optional output that is left out has an empty name, and stays left out.
        outputs = [f"{name}/{index}" if old else "" for index, old in enumerate(node.output)]
        copy = helper.make_node(
            node.op_type, inputs, outputs, name, domain=node.domain, **attributes
        )
        copy.attribute.extend(old for old in node.attribute if old.name not in attributes)
        self.made.append(copy)
        return outputs

    def constant(self, values: Any, dtype: type[np.generic], output: str | None = None) -> str:
        """Add a constant tensor, and return its name."""
        tensor = numpy_helper.from_array(np.asarray(values, dtype))
        return self.add("Constant", output=output, value=tensor)

    def _next_name(self) -> str:
        return f"demur/{self._scope}/{len(self.made)}"


def copied(model: ModelProto) -> ModelProto:
    """Return a deep copy of a model."""
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def replace_all(field: Any, items: Sequence[Any]) -> None:
    """Set the contents of a repeated field, which protobuf does not let one assign to."""
    items = list(items)  # They may be the field's own.
    del field[:]
    field.extend(items)


def sort_nodes(model: ModelProto) -> None:
    """Put each node, in place, after those that it reads, and otherwise keep their order.

    ONNX asks for this order and every edit relies on it, but onnxruntime runs a graph without it.

    Raises:
        ModelError: The nodes read each other in a circle.
    """
    nodes = model.graph.node
    places = {name: place for place, node in enumerate(nodes) for name in node.output}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for place, node in enumerate(nodes):
        sorter.add(place, *(places[name] for name in inputs_of(node) if name in places))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise ModelError(
            "The network's nodes read each other in a circle: export it again."
        ) from error

    ready: list[int] = []
    order = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    if order != sorted(order):
        replace_all(nodes, [nodes[place] for place in order])


def cut(model: ModelProto, outputs: Sequence[str], added: Sequence[NodeProto] = ()) -> ModelProto:
    """Return a copy of a model that computes some tensors and nothing else.

    Args:
        model: The original.
        outputs: The tensors' names.
        added: New nodes, which follow the model's own.
    """
    kept = needed_for(outputs, [*model.graph.node, *added])
    needed = set(outputs)
    for node in kept:
        needed.update(inputs_of(node))
    graph = helper.make_graph(
        nodes=kept,
        name=model.graph.name,
        inputs=model.graph.input,
        outputs=[ValueInfoProto(name=name) for name in outputs],
        initializer=[weights for weights in model.graph.initializer if weights.name in needed],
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
    """Return more of a graph, which may read that graph's tensors and weights.

    Protobuf merges messages that are joined end to end, so the bytes of a model and then those of
    an addition are a whole model, and no weights are stored twice.

    Args:
        nodes: The new nodes.
        inputs: The inputs that the model gains.
        outputs: The names of the outputs that it gains.
    """
    declared = [ValueInfoProto(name=name) for name in outputs]
    graph = GraphProto(node=needed_for(outputs, nodes), input=inputs, output=declared)
    return ModelProto(graph=graph)


def probe(model: ModelProto, names: Sequence[str], *inputs: NDArray[Any]) -> list[NDArray[Any]]:
    """Return the values that the named tensors take for a batch."""
    session = Session(cut(model, names).SerializeToString())
    values = session.run(*inputs)
    return [values[name] for name in names]


def shapes_of(
    model: ModelProto, names: Sequence[str], *inputs: NDArray[Any]
) -> dict[str, tuple[int, ...]]:
    """Return the shapes that the named tensors take for a batch, without keeping their values."""
    if not names:  # onnxruntime loads no graph without outputs.
        return {}
    nodes = Nodes("shapes")
    outputs = {name: nodes.add("Shape", name) for name in names}
    session = Session(cut(model, list(outputs.values()), nodes.made).SerializeToString())
    shapes = session.run(*inputs)
    return {name: tuple(shapes[output].tolist()) for name, output in outputs.items()}
