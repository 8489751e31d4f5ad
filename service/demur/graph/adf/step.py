"""What a rule is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from demur.errors import ModelError
from demur.graph.editing import attributes_of, node_title
from demur.graph.symbols import Operand, Symbol


class Moments(NamedTuple):
    mean: Symbol
    variance: Symbol
    """Of the same shape."""


@dataclass(frozen=True)
class Step:
    """One node of the network, with the moments of its inputs."""

    node: NodeProto
    inputs: list[Moments | Symbol]
    """A bare symbol does not depend on the image, or is an input that was left out."""
    shapes: dict[str, tuple[int, ...]]
    evaluate: Callable[[str], NDArray[Any]]

    @property
    def source(self) -> Moments:
        """For an operator whose other inputs are settings."""
        first, *settings = self.inputs
        if not isinstance(first, Moments) or any(isinstance(x, Moments) for x in settings):
            raise self.refusal("its settings depend on the image")
        return first

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.shapes[self.node.input[0]]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shapes[self.node.output[0]]

    def attribute(self, name: str, default: Any) -> Any:
        return attributes_of(self.node).get(name, default)

    def has(self, index: int) -> bool:
        return index < len(self.node.input) and bool(self.node.input[index])

    def value(self, index: int) -> NDArray[Any]:
        return self.evaluate(self.node.input[index])

    def mean(self, index: int) -> Symbol:
        """As float32, which the moments always are."""
        operand = self.inputs[index]
        if isinstance(operand, Moments):
            return operand.mean
        return operand.apply("Cast", to=TensorProto.FLOAT)

    def variance(self, index: int) -> Symbol | None:
        operand = self.inputs[index]
        return operand.variance if isinstance(operand, Moments) else None

    def moments(self, index: int) -> Moments:
        """A constant has a variance of zero."""
        mean = self.mean(index)
        return Moments(mean, self.variance(index) or zeros_like(mean))

    def again(self, first: Symbol, *others: Operand, **attributes: Any) -> Symbol:
        """The node's operation on other inputs."""
        names = [first.name, *(first.beside(other).name for other in others)]
        return Symbol(first.nodes.repeat(self.node, names, **attributes)[0], first.nodes)

    def on(self, first: Symbol) -> Symbol:
        """The node's operation, with its own settings, on another first input."""
        return self.again(first, *self.settings)

    @property
    def settings(self) -> list[Symbol]:
        return [x.mean if isinstance(x, Moments) else x for x in self.inputs[1:]]

    def refusal(self, cause: str) -> ModelError:
        return ModelError(
            f"ADF cannot convert the {node_title(self.node)}: {cause}. For MC dropout alone, "
            "export with --dropout in place of --adf."
        )


Rule = Callable[[Step], Moments | list[Moments]]


def zeros_like(tensor: Symbol) -> Symbol:
    return tensor.apply("Shape").apply("ConstantOfShape")
