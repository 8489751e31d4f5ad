"""Read an answer of any task. The client and the command line use this, so it loads no torch."""

from collections.abc import Mapping
from typing import Any, Protocol

from demur.errors import DemurError
from demur.tasks.classification.presentation import PredictionPresenter
from demur.tasks.regression.presentation import EstimatePresenter


class Presenter(Protocol):
    """What can be done with one task's answers without its bundle."""

    def recognises(self, answer: Mapping[str, Any]) -> bool:
        """Return whether an answer is of this task."""

    def from_json(self, reply: dict[str, Any]) -> dict[str, Any]:
        """Return a parsed reply with the types that the same answer has in process."""

    def cells(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        """Return `answer` in words, with a `confidence` and a `set` of labels if there are any."""

    def review_cells(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        """Return the task's columns of a review table.

        Those for a person to fill in are empty, since a guess that stood there would be believed.
        """


PRESENTERS: dict[str, Presenter] = {
    "classification": PredictionPresenter(),
    "regression": EstimatePresenter(),
}


def presenter_for(answer: Mapping[str, Any]) -> Presenter:
    """Return the presenter of an answer's task.

    Raises:
        DemurError: The answer is of a task that this release does not have.
    """
    for presenter in PRESENTERS.values():
        if presenter.recognises(answer):
            return presenter
    raise DemurError("This answer is of a task that is not known here: upgrade demur.")
