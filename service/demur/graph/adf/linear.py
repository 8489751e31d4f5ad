"""Sums, products and linear layers."""

import math
from functools import reduce
from operator import add

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, ValueInfoProto, helper

from demur.graph.adf.step import Moments, Rule, Step
from demur.graph.editing import Nodes
from demur.runtime.session import Session


def _sum(step: Step) -> Moments:
    indices = range(len(step.inputs))
    mean = step.again(*map(step.mean, indices))
    variance = reduce(add, filter(None, map(step.variance, indices)))
    # A constant may add axes, or stretch one of length 1.
    if step.output_shape not in (
        step.shapes[step.node.input[i]] for i in indices if step.variance(i)
    ):
        variance = variance.apply("Expand", mean.apply("Shape"))
    return Moments(mean, variance)


def _product(step: Step) -> Moments:
    """For anything linear in each of two inputs: V[ab] = V[a] E[b²] + E[a]² V[b]."""
    two = len(step.inputs) == 2
    if not two and (step.node.op_type == "Einsum" or step.variance(-1)):
        raise step.refusal("it must be a product of two inputs, and a fixed bias")
    a, b, *bias = (step.mean(index) for index in range(len(step.inputs)) if step.has(index))
    gain = {"alpha": step.attribute("alpha", 1.0) ** 2} if step.node.op_type == "Gemm" else {}
    of_a, of_b, terms = step.variance(0), step.variance(1), []
    if of_a:
        terms.append(step.again(of_a, b.square() + of_b if of_b else b.square(), **gain))
    if of_b:
        terms.append(step.again(a.square(), of_b, **gain))
    return Moments(step.again(a, b, *bias), reduce(add, terms))


def _quotient(step: Step) -> Moments:
    """To first order, if the divisor varies."""
    (top, spread), bottom = step.moments(0), step.mean(1)
    mean = top / bottom
    if of_bottom := step.variance(1):
        spread = spread + mean.square() * of_bottom
    return Moments(mean, spread / bottom.square())


def _batch_normalisation(step: Step) -> Moments:
    mean, variance = step.source
    scale, _, _, running = settings = [step.mean(index) for index in range(1, 5)]
    gain = scale.square() / (running + step.attribute("epsilon", 1e-5))
    by_channel = gain.apply("Reshape", [-1] + [1] * (len(step.input_shape) - 2))
    return Moments(step.again(mean, *settings), variance * by_channel)


def _total(step: Step) -> Moments:
    return Moments(*map(step.on, step.source))


def _average(step: Step) -> Moments:
    mean, variance = _total(step)
    return Moments(mean, variance * (math.prod(step.output_shape) / math.prod(step.input_shape)))


def _resampling(step: Step) -> Moments:
    """Pooling and resizing weigh rows and then columns; the variance takes the squared weights."""
    mean, variance = step.source
    if len(step.input_shape) != 4 or step.input_shape[:2] != step.output_shape[:2]:
        raise step.refusal("it must act on the last two of four axes")
    if step.node.op_type == "Resize" and step.attribute("mode", b"nearest") == b"nearest":
        return _total(step)
    rows, columns = (weights**2 for weights in _separable_weights(step))
    across = variance.apply("MatMul", columns)
    return Moments(step.on(mean), across.beside(rows.T).apply("MatMul", across))


def _separable_weights(step: Step) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """[input length, output length] for each axis, found by running the node on single lines."""
    *_, height, width = step.input_shape
    lines = np.zeros((height + width, 1, height, width), np.float32)
    lines[range(height), 0, range(height)] = lines[
        range(height, len(lines)), 0, :, range(width)
    ] = 1
    nodes, inputs = Nodes("weights"), ["lines"]
    for index in range(1, len(step.inputs)):
        value = step.value(index).copy() if step.has(index) else None
        if value is not None and value.dtype == np.int64 and len(value) == 4:  # Whole sizes.
            value[:2] = lines.shape[:2]
        inputs.append("" if value is None else nodes.constant(value, value.dtype.type))
    (output,) = nodes.repeat(step.node, inputs)
    source = helper.make_tensor_value_info("lines", TensorProto.FLOAT, lines.shape)
    graph = helper.make_graph(nodes.made, "weights", [source], [ValueInfoProto(name=output)])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    (responses,) = Session(model.SerializeToString()).run(lines)
    row, column = (length // 2 for length in responses.shape[2:])
    rows, columns = responses[:height, 0, :, column], responses[height:, 0, row]
    return rows, columns / rows[:, row].sum()


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Add", "Sub", "Sum"), _sum),
    **dict.fromkeys(("Mul", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose"), _product),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _average),
    **dict.fromkeys(("AveragePool", "Resize"), _resampling),
    "BatchNormalization": _batch_normalisation,
    "Div": _quotient,
    "Neg": lambda step: Moments(-step.source.mean, step.source.variance),
    "ReduceSum": _total,
}
