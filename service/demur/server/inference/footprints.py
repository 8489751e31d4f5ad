"""Estimates of the memory that a request needs after its images have been decoded."""

import math

from demur.schema import Options
from demur.tasks.protocol import Task

_BYTES_PER_ANSWER = 3000
_BYTES_PER_VALUE = 80
"""A Python float in its list, and its 22 characters of JSON, of which there are briefly two."""
_BYTES_PER_DRAW = 24
"""The noise, the sampled logits, and the intermediate results of counting their votes."""


def answer_bytes(task: Task, options: Options) -> int:
    """Return the most memory that one answer takes until it has been sent."""
    shapes = [field.shape for field in task.fields(options).values()]
    # A list whose length varies, such as a prediction set, may name every output.
    values = sum(_outputs(task) if shape == [-1] else math.prod(shape) for shape in shapes)
    return _BYTES_PER_ANSWER + _BYTES_PER_VALUE * values


def sampling_bytes(task: Task, options: Options) -> int:
    """Return the memory that a batch takes for a caller's own number of samples or passes."""
    draws_per_output = (options.samples or 0) + (options.passes or 0) * task.costly_batch_size
    if draws_per_output == 0:
        return 0
    return _BYTES_PER_DRAW * _outputs(task) * draws_per_output


def _outputs(task: Task) -> int:
    """Return how many classes or values the network has, which is the size of the largest field."""
    return max(math.prod(field.shape) for field in task.fields(Options()).values())
