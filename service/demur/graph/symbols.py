"""Write a formula as Python, and get the nodes that compute it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.graph.editing import Nodes


@dataclass(frozen=True)
class Symbol:
    """A tensor in a graph under construction. Each operation on it adds a node to `nodes`."""

    name: str
    nodes: Nodes

    def apply(self, operator: str, *operands: "Operand", **attributes: Any) -> "Symbol":
        """Add a node that reads this tensor and then `operands`, and return its output."""
        names = [self.as_symbol(operand).name for operand in operands]
        output = self.nodes.add(operator, self.name, *names, **attributes)
        return Symbol(output, self.nodes)

    def as_symbol(self, operand: "Operand") -> "Symbol":
        """Return the operand as a tensor in this symbol's graph.

        Numbers and arrays become float constants, and lists become integer ones.
        """
        if isinstance(operand, Symbol):
            return operand
        dtype = np.int64 if isinstance(operand, list) else np.float32
        return Symbol(self.nodes.constant(operand, dtype), self.nodes)

    def square(self) -> "Symbol":
        return self * self

    def sqrt(self) -> "Symbol":
        return self.apply("Sqrt")

    def __add__(self, other: "Operand") -> "Symbol":
        return self.apply("Add", other)

    def __sub__(self, other: "Operand") -> "Symbol":
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> "Symbol":
        return self.as_symbol(other) - self

    def __mul__(self, other: "Operand") -> "Symbol":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Operand") -> "Symbol":
        return self.apply("Div", other)

    def __neg__(self) -> "Symbol":
        return self.apply("Neg")


Operand = Symbol | float | list[int] | NDArray[Any]
