"""The tasks that there are."""

from demur.tasks.classification.task import Classifier
from demur.tasks.protocol import Task
from demur.tasks.regression.task import Regressor

TASKS: dict[str, type[Task]] = {"classification": Classifier, "regression": Regressor}
