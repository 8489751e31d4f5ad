"""Operators that divide by a sum of their inputs, and powers. All are to first order."""

import math

from demur.graph.adf.step import TINY, Moments, Rule, Step
from demur.graph.symbols import Symbol

_EXPONENTS = {"Sqrt": 0.5, "Reciprocal": -1.0}
_SMALLEST_BASE = 1e-6
"""Keeps the slope of a root or a reciprocal finite at zero."""


def _softmax(step: Step) -> Moments:
    """Convert a softmax by its derivative, ∂pᵢ/∂xⱼ = pᵢ(δᵢⱼ − pⱼ)."""
    mean, variance = step.source
    axis = step.attribute("axis", -1)
    p = step.apply_to(mean)
    shared = (p.square() * variance).apply("ReduceSum", [axis])
    first_order = p.square() * ((1 - p * 2) * variance + shared)
    # No variable between 0 and 1 has a variance above p(1 − p).
    bounded = first_order.apply("Min", p * (1 - p))
    return Moments(p, bounded.apply("Relu"))


def _layer_normalisation(step: Step) -> Moments:
    source = step.source
    rank = len(step.input_shape)
    first_axis = step.attribute("axis", -1) % rank
    scale = step.mean(1)
    bias = step.mean(2) if step.has_input(2) else None
    return _normalised(step, source, list(range(first_axis, rank)), scale, bias)


def _instance_normalisation(step: Step) -> Moments:
    source = step.source
    axes = list(range(2, len(step.input_shape)))
    scale = step.mean(1)
    bias = step.mean(2)
    per_channel = [-1] + [1] * len(axes)
    scale = scale.apply("Reshape", per_channel)
    bias = bias.apply("Reshape", per_channel)
    return _normalised(step, source, axes, scale, bias)


def _normalised(
    step: Step, source: Moments, axes: list[int], scale: Symbol, bias: Symbol | None
) -> Moments:
    """Return the moments after standardising over the last `axes`, scaling and shifting.

    The noise adds to the divisor, and the part of it that shifts or scales all values is removed.
    """
    mean, variance = source
    epsilon = step.attribute("epsilon", 1e-5)
    count = math.prod(step.input_shape[axis] for axis in axes)

    centred = mean - mean.apply("ReduceMean", axes)
    noise = variance.apply("ReduceMean", axes)
    power = centred.square().apply("ReduceMean", axes) + noise + epsilon
    standardised = centred / power.sqrt()
    leverage = (standardised.square() + 1) / count
    residual_variance = (variance + leverage * (noise - variance * 2)).apply("Relu")

    output_mean = standardised * scale
    if bias is not None:
        output_mean = output_mean + bias
    return Moments(output_mean, residual_variance / power * scale.square())


def _l2_norm(step: Step) -> Moments:
    mean, variance = step.source
    root_mean_squares = (mean.square() + variance).sqrt()
    norm = step.apply_to(root_mean_squares)
    std = step.apply_to(mean * variance.sqrt()) / (norm + TINY)
    return Moments(norm, std.square())


def _power(step: Step) -> Moments:
    mean, variance = step.source
    operator = step.node.op_type
    exponent = step.mean(1) if operator == "Pow" else mean.as_symbol(_EXPONENTS[operator])
    base = mean.apply("Abs").apply("Max", _SMALLEST_BASE)
    slope = base.apply("Pow", exponent - 1) * exponent
    return Moments(mean.apply("Pow", exponent), variance * slope.square())


RULES: dict[str, Rule] = {
    "InstanceNormalization": _instance_normalisation,
    "LayerNormalization": _layer_normalisation,
    "Pow": _power,
    "Reciprocal": _power,
    "ReduceL2": _l2_norm,
    "Softmax": _softmax,
    "Sqrt": _power,
}
