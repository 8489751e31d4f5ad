"""A bundle in memory, and the kinds that there are."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from pydantic import Field

from demur.bundle.classification import (
    ClassifierManifest,
    ClassifierState,
    FirstStage,
    FirstStageState,
)
from demur.bundle.manifest import Manifest
from demur.bundle.regression import RegressionManifest, RegressionState
from demur.bundle.serialisation import Arrays
from demur.bundle.state import State
from demur.runtime.mc_dropout import DropoutGraphs

TaskManifest = TypeVar("TaskManifest", bound=Manifest, covariant=True)
TaskState = TypeVar("TaskState", bound=State, covariant=True)


@dataclass(frozen=True)
class Origin:
    """Where a bundle was stored, and the version that was there."""

    paths: frozenset[Path]
    version: str


@dataclass(frozen=True)
class Bundle(Generic[TaskManifest, TaskState]):
    """Everything that decides an answer."""

    manifest: TaskManifest
    state: TaskState
    graph: bytes
    """The backbone, as a serialised ONNX model."""
    dropout_graphs: DropoutGraphs | None = None
    first_stage_graph: bytes | None = None
    """The backbone of a cascade's small network. `graph` is then the large one's."""
    name: str = ""
    """That of its folder, once it has one."""
    origin: Origin | None = field(default=None, compare=False)
    """A bundle that is derived from this one must keep it, for `write_bundle` to check."""


AnyBundle = Bundle[Manifest, State]
ClassifierBundle = Bundle[ClassifierManifest, ClassifierState]
RegressionBundle = Bundle[RegressionManifest, RegressionState]

AnyManifest = Annotated[ClassifierManifest | RegressionManifest, Field(discriminator="task")]
STATE_READERS: dict[str, Callable[[Any, Arrays], State]] = {
    "classification": ClassifierState.read,
    "regression": RegressionState.read,
}


class StoredFirstStage(NamedTuple):
    """The parts of a cascade's small network."""

    graph: bytes
    settings: FirstStage
    state: FirstStageState


def first_stage_of(bundle: ClassifierBundle) -> StoredFirstStage | None:
    """Return a bundle's small network, if it is a cascade."""
    graph = bundle.first_stage_graph
    settings = bundle.manifest.first_stage
    state = bundle.state.first_stage
    if graph is None or settings is None or state is None:
        return None
    return StoredFirstStage(graph, settings, state)
