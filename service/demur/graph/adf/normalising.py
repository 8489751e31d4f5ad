"""Operators that divide by a sum of their inputs, and powers. All are to first order."""

import math

from demur.graph.adf.step import Moments, Rule, Step

_TINY = 1e-24


def _softmax(step: Step) -> Moments:
    """∂pᵢ/∂xⱼ is pᵢ(δᵢⱼ − pⱼ). No variable between 0 and 1 has a variance above p(1 − p)."""
    mean, variance = step.source
    shares = step.on(mean)
    others = (shares.square() * variance).apply("ReduceSum", [step.attribute("axis", -1)])
    spread = shares.square() * ((1 - shares * 2) * variance + others)
    return Moments(shares, spread.apply("Min", shares * (1 - shares)).apply("Relu"))


def _normalisation(step: Step) -> Moments:
    """The noise adds to the divisor, and the part of it that shifts or scales all is removed."""
    (mean, variance), rank = step.source, len(step.input_shape)
    by_layer = step.node.op_type == "LayerNormalization"
    axes = list(range(step.attribute("axis", -1) % rank if by_layer else 2, rank))
    scale, *bias = (step.mean(index) for index in (1, 2) if step.has(index))
    if not by_layer:
        scale, *bias = (x.apply("Reshape", [-1] + [1] * len(axes)) for x in (scale, *bias))
    centred = mean - mean.apply("ReduceMean", axes)
    noise = variance.apply("ReduceMean", axes)
    power = centred.square().apply("ReduceMean", axes) + noise + step.attribute("epsilon", 1e-5)
    standard = centred / power.sqrt()
    leverage = (standard.square() + 1) / math.prod(step.input_shape[axes[0] :])
    kept = (variance + leverage * (noise - variance * 2)).apply("Relu")
    return Moments(sum(bias, standard * scale), kept / power * scale.square())


def _length(step: Step) -> Moments:
    mean, variance = step.source
    length = step.on((mean.square() + variance).sqrt())
    return Moments(length, (step.on(mean * variance.sqrt()) / (length + _TINY)).square())


def _power(step: Step) -> Moments:
    mean, variance = step.source
    exponent = step.mean(1) if step.has(1) else mean.beside(_EXPONENTS[step.node.op_type])
    slope = mean.apply("Abs").apply("Max", 1e-6).apply("Pow", exponent - 1) * exponent
    return Moments(mean.apply("Pow", exponent), variance * slope.square())


_EXPONENTS = {"Sqrt": 0.5, "Reciprocal": -1.0}

RULES: dict[str, Rule] = {
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization"), _normalisation),
    **dict.fromkeys(("Pow", *_EXPONENTS), _power),
    "ReduceL2": _length,
    "Softmax": _softmax,
}
