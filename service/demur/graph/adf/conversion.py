"""Convert a graph, node by node, to one that propagates means and variances."""

from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from demur.graph.adf import linear, maxima, moving, normalising
from demur.graph.adf.curves import Curves
from demur.graph.adf.step import Moments, Step, mean_of
from demur.graph.editing import Nodes, addition, copied, cut, probe, shapes_of
from demur.graph.operators import STANDARD_DOMAINS
from demur.graph.symbols import Symbol
from demur.graph.wiring import producers_of, varying_tensors
from demur.runtime.mc_dropout import MEAN, VARIANCE

NOISE = "demur/noise"

RULES = linear.RULES | maxima.RULES | moving.RULES | normalising.RULES


def adf_addition(model: ModelProto, extra: ModelProto, *inputs: NDArray[Any]) -> ModelProto:
    """Return an addition to `model` that gives `MEAN` and `VARIANCE` in place of `extra`'s output.

    It takes the inputs of `extra` and then `NOISE`, the variance of the noise in each image.

    Args:
        model: The network.
        extra: An addition to the network, with one output.
        inputs: Example values for the inputs of the network and then of `extra`.

    Raises:
        ModelError: If a node has no rule, or is used in a way that its rule does not cover.
    """
    target = extra.graph.output[0].name
    whole = copied(model)
    whole.MergeFrom(extra)
    network = cut(whole, [target])
    varying = varying_tensors(network)
    shapes = shapes_of(network, sorted(varying), *inputs)
    computed_by_model = producers_of(model)

    def evaluate(name: str) -> NDArray[Any]:
        (value,) = probe(network, [name], *inputs)
        return value

    nodes = Nodes("adf")
    curves = Curves()
    image = network.graph.input[0].name
    converted: dict[str, Moments | Symbol] = {
        image: _noisy_image(Symbol(image, nodes), rank=len(shapes[image]))
    }
    for node in network.graph.node:
        output = node.output[0]
        operands = [converted.get(name, Symbol(name, nodes)) for name in node.input]
        if output in varying and node.op_type != "IsNaN":
            moments = _output_moments(Step(node, operands, shapes, evaluate), curves)
            # Optional outputs, such as MaxPool's indices, get no moments.
            converted.update(zip(node.output, moments, strict=False))
        elif output in varying or output not in computed_by_model:
            # Shapes, and attention's guard against empty rows, follow the mean.
            means = [mean_of(operand).name for operand in operands]
            copies = [Symbol(name, nodes) for name in nodes.repeat(node, means)]
            converted.update(zip(node.output, copies, strict=True))

    result = converted[target]
    assert isinstance(result, Moments)
    nodes.add("Identity", result.mean.name, output=MEAN)
    nodes.add("Identity", result.variance.name, output=VARIANCE)
    noise = helper.make_tensor_value_info(NOISE, TensorProto.FLOAT, ["images"])
    return addition(nodes.made, [*extra.graph.input, noise], [MEAN, VARIANCE])


def _noisy_image(image: Symbol, rank: int) -> Moments:
    """Return the moments of the input: each value has its image's noise as its variance."""
    mean = image.apply("Cast", to=TensorProto.FLOAT)
    per_image = [-1] + [1] * (rank - 1)
    noise = Symbol(NOISE, image.nodes).apply("Reshape", per_image)
    return Moments(mean, noise.apply("Expand", mean.apply("Shape")))


def _output_moments(step: Step, curves: Curves) -> list[Moments]:
    if step.node.domain not in STANDARD_DOMAINS:
        raise step.refusal("it is not a standard operator")

    integrated = curves.follow(step)
    if integrated is not None:
        return [integrated]

    rule = RULES.get(step.node.op_type)
    if rule is None:
        raise step.refusal("there is no rule for its moments")
    moments = rule(step)
    return moments if isinstance(moments, list) else [moments]
