"""Operators that only move values about. Their variances move with them."""

from demur.graph.adf.step import Moments, Rule, Step
from demur.graph.symbols import Symbol


def _moved(step: Step) -> list[Moments]:
    settings, nodes = [setting.name for setting in step.settings], step.source.mean.nodes
    means, variances = (nodes.repeat(step.node, [part.name, *settings]) for part in step.source)
    pairs = zip(means, variances, strict=True)
    return [Moments(Symbol(mean, nodes), Symbol(variance, nodes)) for mean, variance in pairs]


def _joined(step: Step) -> Moments:
    means, variances = zip(*map(step.moments, range(len(step.inputs))), strict=True)
    return Moments(step.again(*means), step.again(*variances))


def _padded(step: Step) -> Moments:
    (mean, variance), (pads, *rest) = step.source, step.settings
    fill = step.mean(2) if step.has(2) else 0.0
    return Moments(
        step.again(mean, pads, fill, *rest[1:]), step.again(variance, pads, 0.0, *rest[1:])
    )


def _chosen(step: Step) -> Moments:
    condition = step.inputs[0]
    assert isinstance(condition, Symbol)  # No rule gives moments to a comparison.
    pairs = zip(step.moments(1), step.moments(2), strict=True)
    return Moments(*(step.again(condition, *pair) for pair in pairs))


_SAME_VALUES = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace", "SpaceToDepth"),
    *("Slice", "Split", "Gather", "Tile", "Expand"),
)

RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME_VALUES, _moved),
    **dict.fromkeys(("Identity", "Dropout", "Cast", "CastLike"), lambda step: step.moments(0)),
    "Concat": _joined,
    "Pad": _padded,
    "Where": _chosen,
}
