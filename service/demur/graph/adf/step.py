"""What a rule is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from demur.errors import ModelError
from demur.graph.symbols import Operand, Symbol
from demur.graph.wiring import attributes_of, node_title
from demur.system.spelling import option

TINY = 1e-24
"""Added to a divisor that is zero where there is no noise."""


class Moments(NamedTuple):
    """A tensor's mean and variance, which have the same shape."""

    mean: Symbol
    variance: Symbol

    def negated(self) -> "Moments":
        """Return the moments of the tensor's negative."""
        return Moments(-self.mean, self.variance)


@dataclass(frozen=True)
class Step:
    """One node of the network, with the moments of its inputs."""

    node: NodeProto
    inputs: list[Moments | Symbol]
    """A bare symbol does not depend on the image, or is an input that was left out."""
    shapes: dict[str, tuple[int, ...]]
    """The shape of each tensor that depends on the image."""
    evaluate: Callable[[str], NDArray[Any]]
    """Computes a named tensor of the original network."""

    @property
    def source(self) -> Moments:
        """The moments of the first input, for an operator whose other inputs are settings."""
        first, *settings = self.inputs
        settings_vary = any(isinstance(setting, Moments) for setting in settings)
        if settings_vary or not isinstance(first, Moments):
            raise self.refusal("its settings depend on the image")
        return first

    @property
    def settings(self) -> list[Symbol]:
        """The inputs after the first, in their own types."""
        return [mean_of(operand) for operand in self.inputs[1:]]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.shapes[self.node.input[0]]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shapes[self.node.output[0]]

    def attribute(self, name: str, default: Any) -> Any:
        return attributes_of(self.node).get(name, default)

    def has_input(self, index: int) -> bool:
        """Return whether an optional input was given."""
        return index < len(self.node.input) and self.node.input[index] != ""

    def varies(self, index: int) -> bool:
        """Return whether an input depends on the image."""
        return isinstance(self.inputs[index], Moments)

    def value(self, index: int) -> NDArray[Any]:
        """Return the value of an input that does not depend on the image."""
        return self.evaluate(self.node.input[index])

    def mean(self, index: int) -> Symbol:
        """Return an input's mean as float32, which moments always are."""
        operand = self.inputs[index]
        if isinstance(operand, Moments):
            return operand.mean
        return operand.apply("Cast", to=TensorProto.FLOAT)

    def variance(self, index: int) -> Symbol | None:
        """Return an input's variance, or None if it is a constant."""
        operand = self.inputs[index]
        return operand.variance if isinstance(operand, Moments) else None

    def moments(self, index: int) -> Moments:
        """Return an input's moments, with a variance of zero if it is a constant."""
        operand = self.inputs[index]
        if isinstance(operand, Moments):
            return operand
        mean = self.mean(index)
        zeros = mean.apply("Shape").apply("ConstantOfShape")
        return Moments(mean, zeros)

    def all_moments(self) -> list[Moments]:
        """Return the moments of every input."""
        return [self.moments(index) for index in range(len(self.inputs))]

    def repeat(self, first: Symbol, *others: Operand, **attributes: Any) -> Symbol:
        """Apply the node's operation to other inputs, and return its first output."""
        names = [first.as_symbol(operand).name for operand in (first, *others)]
        outputs = first.nodes.repeat(self.node, names, **attributes)
        return Symbol(outputs[0], first.nodes)

    def apply_to(self, first: Symbol) -> Symbol:
        """Apply the node's operation, with its own settings, to another first input."""
        return self.repeat(first, *self.settings)

    def apply_to_both(self, moments: Moments) -> Moments:
        """Apply the node's operation, with its own settings, to a mean and to a variance."""
        return Moments(self.apply_to(moments.mean), self.apply_to(moments.variance))

    def refusal(self, cause: str) -> ModelError:
        """Return the error for a node that cannot be converted."""
        return ModelError(
            f"ADF cannot convert the {node_title(self.node)}: {cause}. For MC dropout alone, "
            f"export with {option('dropout', True)} in place of {option('adf', True)}."
        )


Rule = Callable[[Step], Moments | list[Moments]]
"""Gives the moments of a node's output, or of each output if it may have several."""


def mean_of(operand: Moments | Symbol) -> Symbol:
    """Return the mean of a tensor that has moments, and any other tensor as it is."""
    return operand.mean if isinstance(operand, Moments) else operand
