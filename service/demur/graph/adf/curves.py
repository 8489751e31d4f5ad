"""Smooth functions of one value, by Gauss-Hermite quadrature.

Exporters write SiLU as x × sigmoid(x), and GELU as a longer chain. The factors are far from
independent, so a whole chain that reads one tensor is integrated as one function.
"""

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


class _Curve(NamedTuple):
    root: str
    values: Symbol
    """[points, ...]: the tensor, for each of the root's quadrature points."""


class Curves:
    def __init__(self) -> None:
        self._curves: dict[str, _Curve] = {}

    def follow(self, step: Step) -> Moments | None:
        """The moments of a node that needs quadrature; None if its own rule will do."""
        names = [
            n for n, x in zip(step.node.input, step.inputs, strict=True) if isinstance(x, Moments)
        ]
        roots = {self._curves[name].root if name in self._curves else name for name in names}
        if len(roots) > 1 or not _is_pointwise(step):
            return None
        rank = len(step.output_shape)
        inputs = [self._values(step, index, rank) for index in range(len(step.inputs))]
        values = step.again(*inputs)
        self._curves[step.node.output[0]] = _Curve(roots.pop(), values)
        if len(names) == 1 and step.node.op_type not in SMOOTH | {"Pow"}:
            return None
        weights = _along_first_axis(_WEIGHTS / _WEIGHTS.sum(), rank)
        mean = (values * weights).apply("ReduceSum", [0], keepdims=0)
        return Moments(
            mean, ((values - mean).square() * weights).apply("ReduceSum", [0], keepdims=0)
        )

    def _values(self, step: Step, index: int, rank: int) -> Symbol:
        name, operand = step.node.input[index], step.inputs[index]
        if isinstance(operand, Symbol):
            return step.mean(index) if name else operand
        if name not in self._curves:
            points = operand.variance.sqrt() * _along_first_axis(_POINTS, rank) + operand.mean
            self._curves[name] = _Curve(name, points)
        return self._curves[name].values


def _is_pointwise(step: Step) -> bool:
    """And defined for every real number, since the points may fall anywhere."""
    kind = step.node.op_type
    if any(
        len(step.shapes[n]) != len(step.output_shape) for n in step.node.input if n in step.shapes
    ):
        return False
    if kind == "Pow":
        return not step.variance(1) and bool(np.isin(step.value(1), (2, 3, 4)).all())
    return not step.variance(1) if kind == "Div" else kind in SMOOTH | _ARITHMETIC | _KINKED


def _along_first_axis(values: np.ndarray, rank: int) -> np.ndarray:
    return values.reshape(-1, *[1] * rank)
