"""Smooth functions of one value, by Gauss-Hermite quadrature.

Exporters write SiLU as x × sigmoid(x), and GELU as a longer chain. The factors are far from
independent, so a whole chain that reads one tensor is integrated as one function.
"""

from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from demur.graph.adf.step import Moments, Step
from demur.graph.symbols import Symbol

SMOOTH = frozenset(
    {"Sigmoid", "Tanh", "Gelu", "Erf", "HardSwish", "Mish", "Softplus", "Softsign"}
    | {"Elu", "Selu", "Celu", "Exp", "Atan", "Sin", "Cos"}
)
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Neg", "Max", "Min"})
_KINKED = frozenset({"Relu", "LeakyRelu", "PRelu", "Abs", "Clip", "HardSigmoid"})
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
_CENTRE = len(_POINTS) // 2


class _Curve(NamedTuple):
    root: str
    values: list[Symbol]
    """The tensor, for each of the root's quadrature points. Stacked, they take more memory."""


class Curves:
    def __init__(self) -> None:
        self._curves: dict[str, _Curve] = {}

    def follow(self, step: Step) -> Moments | None:
        """The moments of a node that needs quadrature; None if its own rule will do."""
        names = [name for name in step.node.input if name in step.shapes]
        roots = {self._curves[name].root if name in self._curves else name for name in names}
        if len(roots) > 1 or not _is_pointwise(step):
            return None
        inputs = (self._values(step, index) for index in range(len(step.inputs)))
        values = [step.again(*at_point) for at_point in zip(*inputs, strict=True)]
        self._curves[step.node.output[0]] = _Curve(roots.pop(), values)
        smooth = len(names) > 1 or step.node.op_type in SMOOTH | {"Pow"}
        return _integrated(values) if smooth else None

    def _values(self, step: Step, index: int) -> list[Symbol]:
        name, operand = step.node.input[index], step.inputs[index]
        if isinstance(operand, Symbol):
            return [step.mean(index) if name else operand] * len(_POINTS)
        if name not in self._curves:
            mean, std = operand.mean, operand.variance.sqrt()
            points = [mean if n == _CENTRE else std * z + mean for n, z in enumerate(_POINTS)]
            self._curves[name] = _Curve(name, points)
        return self._curves[name].values


def _integrated(values: list[Symbol]) -> Moments:
    """As departures from the centre, which are exactly zero where the variance is."""
    centre, weights = values[_CENTRE], _WEIGHTS / _WEIGHTS.sum()
    departures = [(x - centre, w) for x, w in zip(values, weights, strict=True) if x is not centre]
    weighted = [(departure, departure * weight) for departure, weight in departures]
    shift = reduce(add, (part for _, part in weighted))
    squares = reduce(add, (departure * part for departure, part in weighted))
    return Moments(centre + shift, (squares - shift.square()).apply("Relu"))


def _is_pointwise(step: Step) -> bool:
    """And defined for every real number, since the points may fall anywhere."""
    kind = step.node.op_type
    if kind == "Pow":
        return not step.variance(1) and bool(np.isin(step.value(1), (2, 3, 4)).all())
    return not step.variance(1) if kind == "Div" else kind in SMOOTH | _ARITHMETIC | _KINKED
