"""What `evaluate_bundle` knows of a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from demur.bundle.contents import AnyBundle
from demur.datasets.example import Example
from demur.datasets.joining import Data
from demur.datasets.selection import Selection
from demur.evaluation.results import Evaluation
from demur.evaluation.review_tables import ServedAnswer
from demur.runtime.engine import Engine


@dataclass(frozen=True)
class Inputs:
    """What a bundle is measured on."""

    examples: list[Example]
    """All of `data`."""
    familiar: list[Example]
    """Those of them that are not labelled as foreign."""
    foreign: dict[str, list[Example]]
    """Each foreign set, by name."""
    served: list[ServedAnswer]
    """The rows of any review tables in `data`."""
    older: AnyBundle | None
    """A bundle to compare with."""
    engine: Engine

    @property
    def reviewed(self) -> set[str]:
        """The names of the images in review tables. They are no fair sample of all images."""
        return {answer.image for answer in self.served}


class Outcome(NamedTuple):
    """The figures, and the means to make their HTML report if one is wanted."""

    evaluation: Evaluation
    render_report: Callable[[], str]


class Evaluator(Protocol):
    """A module that measures the bundles of one task."""

    def open_familiar(
        self, manifest: Any, data: Data, target: Sequence[str], selection: Selection
    ) -> list[Example]:
        """List a set, with the right answers that it has."""

    def open_foreign(self, data: Data, selection: Selection) -> list[Example]:
        """List a set that has no right answers."""

    def evaluate(self, bundle: Any, inputs: Inputs) -> Outcome:
        """Run the bundle as it is served, and measure it."""
