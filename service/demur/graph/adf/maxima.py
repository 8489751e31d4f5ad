"""ReLU, its relatives and max pooling: all are maxima of Gaussians (Clark, 1961)."""

import math
from functools import reduce
from typing import NamedTuple

from demur.graph.adf.step import TINY, Moments, Rule, Step
from demur.graph.symbols import Symbol

_CERTAIN = 6.0
"""The number of standard deviations beyond which Φ is 0 or 1 in float32."""
_HUGE = 1e30
"""Stands for infinity, which would turn the formulas into NaN."""


class _Crossing(NamedTuple):
    """How a Gaussian x, with standard deviation s and mean zs, lies across zero."""

    above: Symbol
    """P(x > 0), which is Φ(z)."""
    lift: Symbol
    """E[relu(x)] − relu(E[x])."""
    loss: Symbol
    """Φ(z) − V[relu(x)] / s²."""


def _crossing(mean: Symbol, variance: Symbol) -> _Crossing:
    """Return ReLU's moments as small corrections.

    The direct form, E[y²] − E[y]², would cancel to noise in the tails.
    """
    std = (variance + TINY).sqrt()
    z = (mean / std).apply("Clip", -_CERTAIN, _CERTAIN)
    erf = (z * math.sqrt(0.5)).apply("Erf")
    above = erf.apply("HardSigmoid", alpha=0.5, beta=0.5)  # (1 + erf) / 2, in one node.
    log_density = z.square() * -0.5 - math.log(2 * math.pi) / 2
    density = log_density.apply("Exp")
    rectified = z * above + density  # E[relu(x)] / s.
    lift = (rectified - z.apply("Relu")) * std
    loss = rectified * (rectified - z)
    return _Crossing(above, lift, loss)


def _rectified(x: Moments) -> Moments:
    """Return the moments of relu(x)."""
    above, lift, loss = _crossing(x.mean, x.variance)
    mean = x.mean.apply("Relu") + lift
    variance = x.variance * (above - loss).apply("Relu")
    return Moments(mean, variance)


def _maximum(a: Moments, b: Moments) -> Moments:
    """Return the moments of max(a, b)."""
    gap_variance = a.variance + b.variance
    above, lift, loss = _crossing(a.mean - b.mean, gap_variance)
    variance = b.variance + (a.variance - b.variance) * above - gap_variance * loss
    mean = a.mean.apply("Max", b.mean) + lift
    return Moments(mean, variance.apply("Relu"))


def _clipped(x: Moments, low: float, high: float) -> Moments:
    """Return the moments of clip(x, low, high) = low + relu(x − low) − relu(x − high)."""
    # Further out nothing changes but the rounding of those two terms.
    reach = x.variance.sqrt() * _CERTAIN
    near_mean = x.mean.apply("Max", low - reach).apply("Min", reach + high)
    over_low = _rectified(Moments(near_mean - low, x.variance))
    over_high = _rectified(Moments(near_mean - high, x.variance))

    mean = over_low.mean - over_high.mean + low
    variance = over_low.variance - over_high.variance - over_high.mean * (high - mean) * 2
    return Moments(mean, variance.apply("Relu").apply("Min", x.variance))


def _relu(step: Step) -> Moments:
    return _rectified(step.source)


def _leaky_relu(step: Step) -> Moments:
    """Convert ax + (1 − a) relu(x), of which Abs is the case a = −1.

    The two terms' covariance is a (1 − a) V[x] Φ(z), by Stein's lemma.
    """
    mean, variance = step.source
    if step.has_input(1):
        slope = step.mean(1)
    elif step.node.op_type == "Abs":
        slope = mean.as_symbol(-1.0)
    else:
        slope = mean.as_symbol(step.attribute("alpha", 0.01))

    above, lift, loss = _crossing(mean, variance)
    relu_share = 1 - slope
    gain = slope.square() + relu_share.square() * (above - loss) + slope * relu_share * 2 * above
    output_mean = mean * slope + (mean.apply("Relu") + lift) * relu_share
    return Moments(output_mean, variance * gain.apply("Relu"))


def _clip(step: Step) -> Moments:
    source = step.source
    low = step.value(1).item() if step.has_input(1) else -math.inf
    high = step.value(2).item() if step.has_input(2) else math.inf
    has_low = low > -_HUGE
    has_high = high < _HUGE
    if has_low and has_high:
        return _clipped(source, low, high)
    if has_low:
        return _maximum(source, step.moments(1))
    if has_high:
        return _maximum(source.negated(), step.moments(2).negated()).negated()
    return source


def _hard_sigmoid(step: Step) -> Moments:
    mean, variance = step.source
    slope = step.attribute("alpha", 0.2)
    offset = step.attribute("beta", 0.5)
    line = Moments(mean * slope + offset, variance * slope**2)
    return _clipped(line, low=0, high=1)


def _max(step: Step) -> Moments:
    result = step.moments(0)
    for index in range(1, len(step.inputs)):
        result = _maximum(result, step.moments(index))
    return result


def _min(step: Step) -> Moments:
    """Convert min(a, b) as −max(−a, −b)."""
    result = step.moments(0).negated()
    for index in range(1, len(step.inputs)):
        result = _maximum(result, step.moments(index).negated())
    return result.negated()


def _max_pool(step: Step) -> Moments:
    """Pool an axis at a time and two values at a time, taking each maximum as Gaussian again."""
    result = step.source
    kernel_shape = step.attribute("kernel_shape", None)
    rank = len(kernel_shape)
    strides = step.attribute("strides", [1] * rank)
    dilations = step.attribute("dilations", [1] * rank)

    for index, size in enumerate(kernel_shape):
        axis = index + 2
        stride = strides[index]
        dilation = dilations[index]
        # The stretch of the input that one element of the kernel visits.
        span = (step.output_shape[axis] - 1) * stride + 1
        padding = max(0, span + (size - 1) * dilation - step.input_shape[axis])
        before = _padding_before(step, index, padding)
        padded = _padded(result, axis, before, after=max(0, padding - before))

        starts = range(0, size * dilation, dilation)
        elements = [_sliced(padded, axis, start, start + span, stride) for start in starts]
        result = reduce(_maximum, elements)
    return result


def _padding_before(step: Step, index: int, padding: int) -> int:
    """Return how much a pool pads the start of a spatial axis that needs `padding` in all."""
    auto_pad = step.attribute("auto_pad", b"NOTSET")
    if auto_pad == b"SAME_UPPER":
        return padding // 2
    if auto_pad == b"SAME_LOWER":
        return padding - padding // 2
    pads = step.attribute("pads", None)
    return 0 if pads is None else int(pads[index])


def _reduce_max(step: Step) -> Moments:
    """Halve each reduced axis, by the maximum of its two halves, until one value is left."""
    result = step.source
    shape = step.input_shape
    if step.has_input(1):
        axes = step.value(1).tolist()
    elif step.node.op_type == "GlobalMaxPool":
        axes = range(2, len(shape))
    else:
        axes = range(len(shape))

    for axis in axes:
        length = shape[axis]
        while length > 1:
            even = _padded(result, axis, before=0, after=length % 2)
            length = math.ceil(length / 2)
            first_half = _sliced(even, axis, 0, length)
            second_half = _sliced(even, axis, length, 2 * length)
            result = _maximum(first_half, second_half)
    # The node itself now only drops those axes, if it is set to.
    return step.apply_to_both(result)


def _padded(x: Moments, axis: int, before: int, after: int) -> Moments:
    """Pad an axis with values that are never the maximum."""
    if before == 0 and after == 0:
        return x
    mean = x.mean.apply("Pad", [before, after], -_HUGE, [axis])
    variance = x.variance.apply("Pad", [before, after], 0.0, [axis])
    return Moments(mean, variance)


def _sliced(x: Moments, axis: int, start: int, end: int, stride: int = 1) -> Moments:
    mean = x.mean.apply("Slice", [start], [end], [axis], [stride])
    variance = x.variance.apply("Slice", [start], [end], [axis], [stride])
    return Moments(mean, variance)


RULES: dict[str, Rule] = {
    "Abs": _leaky_relu,
    "Clip": _clip,
    "GlobalMaxPool": _reduce_max,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": _leaky_relu,
    "Max": _max,
    "MaxPool": _max_pool,
    "Min": _min,
    "PRelu": _leaky_relu,
    "ReduceMax": _reduce_max,
    "Relu": _relu,
}
