"""Write a formula as Python, and get the nodes that compute it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.graph.editing import Nodes


@dataclass(frozen=True)
class Symbol:
    """A tensor in a graph under construction."""

    name: str
    nodes: Nodes

    def apply(self, operator: str, *others: "Operand", **attributes: Any) -> "Symbol":
        names = (self.beside(other).name for other in others)
        return Symbol(self.nodes.add(operator, self.name, *names, **attributes), self.nodes)

    def beside(self, operand: "Operand") -> "Symbol":
        """Numbers and arrays become float constants, and lists become integer ones."""
        if isinstance(operand, Symbol):
            return operand
        kind = np.int64 if isinstance(operand, list) else np.float32
        return Symbol(self.nodes.constant(operand, kind), self.nodes)

    def square(self) -> "Symbol":
        return self * self

    def sqrt(self) -> "Symbol":
        return self.apply("Sqrt")

    def __add__(self, other: "Operand") -> "Symbol":
        return self.apply("Add", other)

    def __sub__(self, other: "Operand") -> "Symbol":
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> "Symbol":
        return self.beside(other) - self

    def __mul__(self, other: "Operand") -> "Symbol":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Operand") -> "Symbol":
        return self.apply("Div", other)

    def __neg__(self) -> "Symbol":
        return self.apply("Neg")


Operand = Symbol | float | list[int] | NDArray[Any]
