"""Rewrite a graph node by node."""

from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from demur.graph.adf import linear, maxima, moving, normalising
from demur.graph.adf.curves import Curves
from demur.graph.adf.step import Moments, Step
from demur.graph.editing import Nodes, addition, copied, cut, probe, shapes_of, varying_tensors
from demur.graph.symbols import Symbol

NOISE, MEAN, VARIANCE = "demur/noise", "demur/mean", "demur/variance"
RULES = linear.RULES | maxima.RULES | moving.RULES | normalising.RULES


def with_moments(model: ModelProto, extra: ModelProto, *inputs: NDArray[Any]) -> ModelProto:
    """An addition to `model` that gives the moments of what the addition `extra` gives.

    It has one more input: the variance of the noise in each image's values. `inputs` are examples.
    """
    whole = copied(model)
    whole.MergeFrom(extra)
    network = cut(whole, [target := extra.graph.output[0].name])
    varying, nodes, curves = varying_tensors(network), Nodes("adf"), Curves()
    shapes = shapes_of(network, sorted(varying), *inputs)
    present = {name for node in model.graph.node for name in node.output}

    source = network.graph.input[0].name
    image = Symbol(source, nodes).apply("Cast", to=TensorProto.FLOAT)
    noise = Symbol(NOISE, nodes).apply("Reshape", [-1] + [1] * (len(shapes[source]) - 1))
    known: dict[str, Moments | Symbol] = {
        source: Moments(image, noise.apply("Expand", image.apply("Shape")))
    }
    for node in network.graph.node:
        operands = [known.get(name) or Symbol(name, nodes) for name in node.input]
        step = Step(node, operands, shapes, lambda name: probe(network, [name], *inputs)[0])
        if node.output[0] in varying and node.op_type != "IsNaN":
            known.update(zip(node.output, _moments(step, curves), strict=False))
        elif node.output[0] in varying or node.output[0] not in present:
            # Shapes, and attention's guard against empty rows, follow the mean.
            means = [x.mean.name if isinstance(x, Moments) else x.name for x in operands]
            outputs = (Symbol(name, nodes) for name in nodes.repeat(node, means))
            known.update(zip(node.output, outputs, strict=True))

    result = known[target]
    assert isinstance(result, Moments)
    for part, name in zip(result, (MEAN, VARIANCE), strict=True):
        nodes.add("Identity", part.name, output=name)
    level = helper.make_tensor_value_info(NOISE, TensorProto.FLOAT, ["images"])
    return addition(nodes.made, [*extra.graph.input, level], [MEAN, VARIANCE])


def _moments(step: Step, curves: Curves) -> list[Moments]:
    if step.node.domain not in ("", "ai.onnx"):
        raise step.refusal("it is not a standard operator")
    if moments := curves.follow(step):
        return [moments]
    if step.node.op_type not in RULES:
        raise step.refusal("there is no rule for its moments")
    result = RULES[step.node.op_type](step)
    return result if isinstance(result, list) else [result]
