"""What the predictor, the server and the command line know of a task.

Every answer is made in the same four steps: the network runs, its outputs become scores,
`decide` flags the scores, and the flagged scores become responses. A `Method` supplies all but
the third, and a `Task` is a bundle's methods.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple, Protocol

from demur.bundle.contents import Bundle
from demur.errors import UnprocessableError
from demur.runtime.engine import Engine
from demur.runtime.session import BaseSession
from demur.schema import Options
from demur.tasks.summary import Summary
from demur.uncertainty.decision import Flags, Scores, Thresholds

Response = dict[str, Any]
"""An answer's fields, before the predictor adds the model and the latencies."""


def not_finite_error() -> UnprocessableError:
    """Return the error for an image whose scores are not all numbers."""
    return UnprocessableError("The network's output for this image is not a number.", "not_finite")


class Method(Protocol):
    """One way to answer. Only the method itself reads the outputs that it makes."""

    def run_network(self, images: Any, options: Options) -> Any:
        """Run the graphs on a batch of preprocessed images."""

    def score(self, outputs: Any, options: Options) -> Scores:
        """Return the answers as arrays, with what the flag reads."""

    def thresholds(self, options: Options) -> Thresholds:
        """Return where the flag cuts."""

    def respond(self, outputs: Any, scores: Any, flags: Flags, options: Options) -> list[Response]:
        """Return a response for each row of the scores."""


class Field(NamedTuple):
    """A field of an answer as a tensor, in the terms of the Open Inference Protocol."""

    datatype: Literal["BOOL", "BYTES", "FP32", "INT64"]
    shape: list[int]
    """For one image. A list of names whose length varies has the shape [-1]."""
    convert: Callable[[Any], Any] | None = None
    """Turns the answer's value into one that the tensor can hold, where it is not one already."""
    labels: Sequence[str] | None = None
    """The name of each value, where the field has one for each class."""


class Task(Protocol):
    """A bundle that is ready to answer."""

    def __init__(self, bundle: Bundle[Any, Any], engine: Engine) -> None:
        """Load the graph that the default method needs."""

    @property
    def methods(self) -> Mapping[str, Method]:
        """The methods that this bundle has, by the value of the option `method`."""

    @property
    def default_method_options(self) -> Set[str]:
        """The names of the options that the default method reads."""

    @property
    def session(self) -> BaseSession:
        """The graph that the default method runs."""

    @property
    def batch_size(self) -> int:
        """How many images the default method takes at once."""

    @property
    def costly_batch_size(self) -> int:
        """How many it takes with costly options."""

    @property
    def max_answers(self) -> int | None:
        """How many answers one request may ask for, if they are so large as to need a limit."""

    @property
    def counted_classes(self) -> Sequence[str | None]:
        """The name that metrics count each `class_index` under, or None to pool it with others."""

    @property
    def is_cascade(self) -> bool:
        """Whether a small network may answer before the one that `methods` run."""

    def first_stage(self, options: Options) -> Method | None:
        """Return the small network's method, if it takes these options. It sets `stage`."""

    def check(self, options: Options) -> None:
        """Raise UnprocessableError unless this bundle can honour every option."""

    def is_costly(self, options: Options) -> bool:
        """Return whether the options ask for more work than the default does."""

    def trial_options(self) -> list[Options]:
        """Return cheap options that between them run every graph but the default's."""

    def fields(self, options: Options) -> dict[str, Field]:
        """Return the fields that /v2 offers, under the names that they have in an answer."""

    @staticmethod
    def summarise(manifest: Any) -> Summary:
        """Say what a bundle of this task holds and promises, beyond what all bundles do."""
