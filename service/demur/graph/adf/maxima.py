"""ReLU, its relatives and max pooling: all are maxima of Gaussians (Clark, 1961)."""

import math
from functools import reduce
from typing import NamedTuple

from demur.graph.adf.step import Moments, Rule, Step
from demur.graph.symbols import Symbol

_TINY = 1e-24
_CERTAIN = 6.0
"""Standard deviations beyond which Φ is 0 or 1 in float32."""
_LOWEST = -1e30


class _Crossing(NamedTuple):
    """For a Gaussian x with standard deviation s and mean zs."""

    above: Symbol
    """P(x > 0), which is Φ(z)."""
    lift: Symbol
    """E[relu(x)] − relu(E[x])."""
    loss: Symbol
    """Φ(z) − V[relu(x)] / s²."""


def _crossing(mean: Symbol, variance: Symbol) -> _Crossing:
    """In terms of small corrections, since E[y²] − E[y]² would cancel to noise in the tails."""
    std = (variance + _TINY).sqrt()
    z = (mean / std).apply("Clip", -_CERTAIN, _CERTAIN)
    above = (z * math.sqrt(0.5)).apply("Erf").apply("HardSigmoid", alpha=0.5, beta=0.5)
    density = (z.square() * -0.5 - math.log(2 * math.pi) / 2).apply("Exp")
    rectified = z * above + density
    return _Crossing(above, (rectified - z.apply("Relu")) * std, rectified * (rectified - z))


def _rectified(x: Moments) -> Moments:
    above, lift, loss = _crossing(*x)
    return Moments(x.mean.apply("Relu") + lift, x.variance * (above - loss).apply("Relu"))


def _maximum(a: Moments, b: Moments) -> Moments:
    both = a.variance + b.variance
    above, lift, loss = _crossing(a.mean - b.mean, both)
    variance = b.variance + (a.variance - b.variance) * above - both * loss
    return Moments(a.mean.apply("Max", b.mean) + lift, variance.apply("Relu"))


def _negated(x: Moments) -> Moments:
    return Moments(-x.mean, x.variance)


def _leaky(step: Step) -> Moments:
    """ax + (1 − a) relu(x). The two terms' covariance is a (1 − a) V[x] Φ(z), by Stein's lemma."""
    mean, variance = step.source
    default = -1.0 if step.node.op_type == "Abs" else 0.01
    slope = step.mean(1) if step.has(1) else mean.beside(step.attribute("alpha", default))
    (above, lift, loss), rest = _crossing(mean, variance), 1 - slope
    gain = slope.square() + rest.square() * (above - loss) + slope * rest * 2 * above
    return Moments(mean * slope + (mean.apply("Relu") + lift) * rest, variance * gain.apply("Relu"))


def _clipped(x: Moments, low: float, high: float) -> Moments:
    """low + relu(x − low) − relu(x − high)."""
    # Further out nothing changes but the rounding of those two terms.
    reach = x.variance.sqrt() * _CERTAIN
    mean = x.mean.apply("Max", low - reach).apply("Min", reach + high)
    first, second = (_rectified(Moments(mean - edge, x.variance)) for edge in (low, high))
    mean = first.mean - second.mean + low
    variance = first.variance - second.variance - second.mean * (high - mean) * 2
    return Moments(mean, variance.apply("Relu").apply("Min", x.variance))


def _clip(step: Step) -> Moments:
    x = step.source
    low, high = (
        step.value(i).item() if step.has(i) else sign * math.inf for i, sign in ((1, -1), (2, 1))
    )
    if low > _LOWEST and -high > _LOWEST:
        return _clipped(x, low, high)
    if low > _LOWEST:
        return _maximum(x, step.moments(1))
    return _negated(_maximum(_negated(x), _negated(step.moments(2)))) if -high > _LOWEST else x


def _hard_sigmoid(step: Step) -> Moments:
    (mean, variance), slope = step.source, step.attribute("alpha", 0.2)
    return _clipped(Moments(mean * slope + step.attribute("beta", 0.5), variance * slope**2), 0, 1)


def _max(step: Step) -> Moments:
    return reduce(_maximum, map(step.moments, range(len(step.inputs))))


def _min(step: Step) -> Moments:
    inputs = map(step.moments, range(len(step.inputs)))
    return _negated(reduce(_maximum, map(_negated, inputs)))


def _max_pool(step: Step) -> Moments:
    """Two values at a time, each maximum being taken as Gaussian again; an axis at a time."""
    x, rank, padding = step.source, len(step.input_shape) - 2, step.attribute("auto_pad", b"")
    for index, size in enumerate(step.attribute("kernel_shape", None)):
        axis = index + 2
        stride, gap = (step.attribute(name, [1] * rank)[index] for name in ("strides", "dilations"))
        span = (step.output_shape[axis] - 1) * stride + 1
        missing = max(0, span + (size - 1) * gap - step.input_shape[axis])
        same = {b"SAME_UPPER": missing // 2, b"SAME_LOWER": missing - missing // 2}
        before = same.get(padding, step.attribute("pads", [0] * rank)[index])
        x = _padded(x, axis, before, max(0, missing - before))
        starts = range(0, size * gap, gap)
        x = reduce(_maximum, [_sliced(x, axis, start, start + span, stride) for start in starts])
    return x


def _reduce_max(step: Step) -> Moments:
    x, shape = step.source, step.input_shape
    everything = range(2 * (step.node.op_type == "GlobalMaxPool"), len(shape))
    for axis in step.value(1).tolist() if step.has(1) else everything:
        length = shape[axis]
        while length > 1:
            x, length = _padded(x, axis, 0, length % 2), (length + 1) // 2
            x = _maximum(_sliced(x, axis, 0, length, 1), _sliced(x, axis, length, 2 * length, 1))
    return Moments(*map(step.on, x))  # Each axis is down to one value, and may have to go.


def _padded(x: Moments, axis: int, before: int, after: int) -> Moments:
    if not (before or after):
        return x
    fills = zip(x, (_LOWEST, 0.0), strict=True)
    return Moments(*(part.apply("Pad", [before, after], fill, [axis]) for part, fill in fills))


def _sliced(x: Moments, axis: int, start: int, end: int, stride: int) -> Moments:
    return Moments(*(part.apply("Slice", [start], [end], [axis], [stride]) for part in x))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("LeakyRelu", "PRelu", "Abs"), _leaky),
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax"), _reduce_max),
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "Max": _max,
    "MaxPool": _max_pool,
    "Min": _min,
    "Relu": lambda step: _rectified(step.source),
}
