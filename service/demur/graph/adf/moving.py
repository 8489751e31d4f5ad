"""Operators that only move values about. Their variances move with them."""

from demur.graph.adf.step import Moments, Rule, Step
from demur.graph.symbols import Symbol


def _identity(step: Step) -> Moments:
    return step.moments(0)


def _rearrangement(step: Step) -> list[Moments]:
    """Rearrange the variances as the means are. Split has several outputs."""
    source = step.source
    nodes = source.mean.nodes
    settings = [setting.name for setting in step.settings]
    means = nodes.repeat(step.node, [source.mean.name, *settings])
    variances = nodes.repeat(step.node, [source.variance.name, *settings])
    return [
        Moments(Symbol(mean, nodes), Symbol(variance, nodes))
        for mean, variance in zip(means, variances, strict=True)
    ]


def _concat(step: Step) -> Moments:
    parts = step.all_moments()
    means = [part.mean for part in parts]
    variances = [part.variance for part in parts]
    return Moments(step.repeat(*means), step.repeat(*variances))


def _pad(step: Step) -> Moments:
    """Pad the mean with the node's constant, and the variance with zero."""
    source = step.source
    pads = step.settings[0]
    optional_axes = step.settings[2:]
    fill = step.mean(2) if step.has_input(2) else 0.0
    mean = step.repeat(source.mean, pads, fill, *optional_axes)
    variance = step.repeat(source.variance, pads, 0.0, *optional_axes)
    return Moments(mean, variance)


def _where(step: Step) -> Moments:
    condition = step.inputs[0]
    assert isinstance(condition, Symbol)  # No rule gives moments to a comparison.
    if_true = step.moments(1)
    if_false = step.moments(2)
    mean = step.repeat(condition, if_true.mean, if_false.mean)
    variance = step.repeat(condition, if_true.variance, if_false.variance)
    return Moments(mean, variance)


RULES: dict[str, Rule] = {
    "Cast": _identity,
    "CastLike": _identity,
    "Concat": _concat,
    "DepthToSpace": _rearrangement,
    "Dropout": _identity,
    "Expand": _rearrangement,
    "Flatten": _rearrangement,
    "Gather": _rearrangement,
    "Identity": _identity,
    "Pad": _pad,
    "Reshape": _rearrangement,
    "Slice": _rearrangement,
    "SpaceToDepth": _rearrangement,
    "Split": _rearrangement,
    "Squeeze": _rearrangement,
    "Tile": _rearrangement,
    "Transpose": _rearrangement,
    "Unsqueeze": _rearrangement,
    "Where": _where,
}
