"""Estimates of the memory that a request needs after its images have been decoded."""

import math

from demur.schema import Options
from demur.tasks.protocol import Task
from demur.uncertainty.laplace.predictive import MAX_CLASSES_SAMPLED

_BYTES_PER_ANSWER = 3000
_BYTES_PER_VALUE = 80
"""A Python float in its list, and its 22 characters of JSON, of which there are briefly two."""
_BYTES_PER_DRAW = 24
"""The noise, the sampled logits, and the intermediate results of counting their votes."""


def answer_bytes(task: Task, options: Options) -> int:
    """Return the most memory that one answer takes until it has been sent."""
    sizes = _field_sizes(task, options)
    values = sum(sizes)
    if options.logits:
        values += min(max(sizes), MAX_CLASSES_SAMPLED) ** 2
    if options.coverage:  # A prediction set may hold every class.
        values += max(sizes)
    return _BYTES_PER_ANSWER + _BYTES_PER_VALUE * values


def sampling_bytes(task: Task, options: Options) -> int:
    """Return the memory that a batch takes for a caller's own number of samples or passes."""
    draws_per_output = (options.samples or 0) + (options.passes or 0) * task.costly_batch_size
    if draws_per_output == 0:
        return 0
    outputs = max(_field_sizes(task, Options()))
    return _BYTES_PER_DRAW * outputs * draws_per_output


def _field_sizes(task: Task, options: Options) -> list[int]:
    # A length that varies is given as -1.
    return [abs(math.prod(field.shape)) for field in task.fields(options).values()]
