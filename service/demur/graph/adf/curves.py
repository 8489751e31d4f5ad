"""Smooth functions of one value, by Gauss-Hermite quadrature.

Exporters write SiLU as x × sigmoid(x), and GELU as a longer chain. The factors are far from
independent, so a whole chain that reads one tensor is integrated as one function.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from demur.graph.adf.step import Moments, Step
from demur.graph.symbols import Symbol

SMOOTH = frozenset(
    {"Sigmoid", "Tanh", "Gelu", "Erf", "HardSwish", "Mish", "Softplus", "Softsign"}
    | {"Elu", "Selu", "Celu", "Exp", "Atan", "Sin", "Cos"}
)
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Neg", "Max", "Min"})
_KINKED = frozenset({"Relu", "LeakyRelu", "PRelu", "Abs", "Clip", "HardSigmoid"})
_WHOLE_EXPONENTS = (2, 3, 4)

_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
_PROBABILITIES = _WEIGHTS / _WEIGHTS.sum()
_CENTRE = len(_POINTS) // 2


@dataclass(frozen=True)
class _Curve:
    """A tensor that is an elementwise function of one other tensor, its root."""

    root: str
    values: list[Symbol]
    """The tensor, for each of the root's quadrature points. Stacked, they take more memory."""


class Curves:
    """Follows chains of elementwise nodes, and integrates those that have no exact rule."""

    def __init__(self) -> None:
        self._curves: dict[str, _Curve] = {}

    def follow(self, step: Step) -> Moments | None:
        """Record a node, and return its moments if it needs quadrature rather than a rule."""
        varying_inputs = [name for name in step.node.input if name in step.shapes]
        roots = {self._root(name) for name in varying_inputs}
        if len(roots) > 1 or not _is_elementwise_everywhere(step):
            return None

        inputs = [self._at_each_point(step, index) for index in range(len(step.inputs))]
        values = [step.repeat(*operands) for operands in zip(*inputs, strict=True)]
        self._curves[step.node.output[0]] = _Curve(roots.pop(), values)

        # The rules take inputs to be independent, which two with one root are not.
        has_dependent_inputs = len(varying_inputs) > 1
        if has_dependent_inputs or step.node.op_type in SMOOTH or step.node.op_type == "Pow":
            return _integrate(values)
        return None

    def _root(self, name: str) -> str:
        return self._curves[name].root if name in self._curves else name

    def _at_each_point(self, step: Step, index: int) -> list[Symbol]:
        """Return an input's value at each quadrature point."""
        operand = step.inputs[index]
        if isinstance(operand, Symbol):
            constant = step.mean(index) if step.has_input(index) else operand
            return [constant] * len(_POINTS)

        name = step.node.input[index]
        if name not in self._curves:
            self._curves[name] = _Curve(name, _quadrature_points(operand))
        return self._curves[name].values


def _quadrature_points(moments: Moments) -> list[Symbol]:
    std = moments.variance.sqrt()
    points = []
    for index, z in enumerate(_POINTS):
        if index == _CENTRE:
            points.append(moments.mean)
        else:
            points.append(std * z + moments.mean)
    return points


def _integrate(values: list[Symbol]) -> Moments:
    """Return the moments of a function from its values at the quadrature points.

    The sums are of departures from the centre, which are exactly zero where the variance is.
    """
    centre = values[_CENTRE]
    off_centre = [index for index in range(len(values)) if index != _CENTRE]
    departures = {index: values[index] - centre for index in off_centre}
    weighted = {index: departures[index] * _PROBABILITIES[index] for index in off_centre}
    shift = reduce(add, weighted.values())
    mean_square = reduce(add, (departures[index] * weighted[index] for index in off_centre))

    mean = centre + shift
    variance = mean_square - shift.square()
    return Moments(mean, variance.apply("Relu"))


def _is_elementwise_everywhere(step: Step) -> bool:
    """Return whether the node is elementwise, and defined wherever the points may fall."""
    operator = step.node.op_type
    if operator == "Pow":
        return not step.varies(1) and bool(np.isin(step.value(1), _WHOLE_EXPONENTS).all())
    if operator == "Div":
        return not step.varies(1)
    return operator in SMOOTH | _ARITHMETIC | _KINKED
