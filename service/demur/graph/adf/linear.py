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
    """Add the variances, whether the values are added or subtracted."""
    means = [step.mean(index) for index in range(len(step.inputs))]
    mean = step.repeat(*means)
    variances = [operand.variance for operand in step.inputs if isinstance(operand, Moments)]
    variance = reduce(add, variances)

    # A constant may add axes, or stretch one of length 1.
    shapes = [step.shapes[name] for index, name in enumerate(step.node.input) if step.varies(index)]
    if step.output_shape not in shapes:
        variance = variance.apply("Expand", mean.apply("Shape"))
    return Moments(mean, variance)


def _negation(step: Step) -> Moments:
    return step.source.negated()


def _product(step: Step) -> Moments:
    """Convert anything that is linear in each of two inputs: V[ab] = V[a] E[b²] + E[a]² V[b]."""
    operator = step.node.op_type
    if len(step.inputs) != 2 and (operator == "Einsum" or step.varies(-1)):
        raise step.refusal("it must be a product of two inputs, and a fixed bias")

    mean_a = step.mean(0)
    mean_b = step.mean(1)
    bias = [step.mean(2)] if step.has_input(2) else []
    variance_a = step.variance(0)
    variance_b = step.variance(1)
    squared_gain = {}
    if operator == "Gemm":
        squared_gain["alpha"] = step.attribute("alpha", 1.0) ** 2

    terms = []
    if variance_a is not None:
        mean_square_b = mean_b.square()
        if variance_b is not None:
            mean_square_b = mean_square_b + variance_b
        terms.append(step.repeat(variance_a, mean_square_b, **squared_gain))
    if variance_b is not None:
        terms.append(step.repeat(mean_a.square(), variance_b, **squared_gain))
    return Moments(step.repeat(mean_a, mean_b, *bias), reduce(add, terms))


def _quotient(step: Step) -> Moments:
    """Convert a division, to first order if the divisor varies."""
    dividend = step.moments(0)
    divisor = step.mean(1)
    divisor_variance = step.variance(1)

    mean = dividend.mean / divisor
    variance = dividend.variance
    if divisor_variance is not None:
        variance = variance + mean.square() * divisor_variance
    return Moments(mean, variance / divisor.square())


def _batch_normalisation(step: Step) -> Moments:
    mean, variance = step.source
    scale = step.mean(1)
    bias = step.mean(2)
    running_mean = step.mean(3)
    running_variance = step.mean(4)

    squared_gain = scale.square() / (running_variance + step.attribute("epsilon", 1e-5))
    per_channel = [-1] + [1] * (len(step.input_shape) - 2)
    squared_gain = squared_gain.apply("Reshape", per_channel)
    normalised = step.repeat(mean, scale, bias, running_mean, running_variance)
    return Moments(normalised, variance * squared_gain)


def _reduce_sum(step: Step) -> Moments:
    return step.apply_to_both(step.source)


def _average(step: Step) -> Moments:
    """Convert a mean of n values, whose variance is their mean variance divided by n."""
    mean, mean_variance = step.apply_to_both(step.source)
    weight = math.prod(step.output_shape) / math.prod(step.input_shape)
    return Moments(mean, mean_variance * weight)


def _resampling(step: Step) -> Moments:
    """Convert pooling or resizing, which weigh rows and then columns.

    The variance takes the squared weights.
    """
    mean, variance = step.source
    if len(step.input_shape) != 4 or step.input_shape[:2] != step.output_shape[:2]:
        raise step.refusal("it must act on the last two of four axes")
    if step.node.op_type == "Resize" and step.attribute("mode", b"nearest") == b"nearest":
        return step.apply_to_both(step.source)

    row_weights, column_weights = _separable_weights(step)
    across = variance.apply("MatMul", column_weights**2)
    resampled = step.apply_to(mean)
    squared_row_weights = across.as_symbol(row_weights.T**2)
    return Moments(resampled, squared_row_weights.apply("MatMul", across))


def _separable_weights(step: Step) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the weights of the rows and of the columns, each as [input length, output length].

    They are found by running the node on images in which a single row or column is lit.
    """
    _, _, height, width = step.input_shape
    lines = np.zeros((height + width, 1, height, width), np.float32)
    for row in range(height):
        lines[row, 0, row, :] = 1
    for column in range(width):
        lines[height + column, 0, :, column] = 1
    responses = _run_node(step, lines)

    _, _, output_height, output_width = responses.shape
    middle_row = output_height // 2
    middle_column = output_width // 2
    row_weights = responses[:height, 0, :, middle_column]
    column_weights = responses[height:, 0, middle_row, :]
    # Each response also holds the other axis's total weight, which padding can take below 1.
    total_weight = row_weights[:, middle_row].sum()
    return row_weights, column_weights / total_weight


def _run_node(step: Step, images: NDArray[np.float32]) -> NDArray[np.float32]:
    """Run the node alone, with its own settings, on any number of images and channels."""
    nodes = Nodes("weights")
    inputs = ["images"]
    for index in range(1, len(step.inputs)):
        if not step.has_input(index):
            inputs.append("")
            continue
        setting = step.value(index).copy()
        is_output_shape = setting.dtype == np.int64 and len(setting) == 4
        if is_output_shape:
            setting[:2] = images.shape[:2]
        inputs.append(nodes.constant(setting, setting.dtype.type))
    (output,) = nodes.repeat(step.node, inputs)

    source = helper.make_tensor_value_info("images", TensorProto.FLOAT, images.shape)
    graph = helper.make_graph(nodes.made, "weights", [source], [ValueInfoProto(name=output)])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    return Session(model.SerializeToString()).run(images)[output]


RULES: dict[str, Rule] = {
    "Add": _sum,
    "AveragePool": _resampling,
    "BatchNormalization": _batch_normalisation,
    "Conv": _product,
    "ConvTranspose": _product,
    "Div": _quotient,
    "Einsum": _product,
    "Gemm": _product,
    "GlobalAveragePool": _average,
    "MatMul": _product,
    "Mul": _product,
    "Neg": _negation,
    "ReduceMean": _average,
    "ReduceSum": _reduce_sum,
    "Resize": _resampling,
    "Sub": _sum,
    "Sum": _sum,
}
