"""Refuse work that would wait too long for a network."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from demur.errors import OverloadedError
from demur.server.inference.batching import Batcher

_MIN_JOBS = 16
_MIN_BATCHES = 2
_MAX_BATCHES = 128


class AdmissionQueue:
    """A batcher with room for about `seconds` of work, at the speed that it has lately had.

    Callers add their jobs to `admitted` from before they are decoded until they are answered.
    """

    def __init__(self, batcher: Batcher[Any, Any, Any], seconds: float) -> None:
        self.batcher = batcher
        self.admitted = 0
        self._seconds = seconds

    def check_room(self) -> None:
        """Raise OverloadedError if the queue is full."""
        batch_size = self.batcher.max_size
        if self.admitted < _MIN_JOBS or self.admitted < _MIN_BATCHES * batch_size:
            return
        done_in_time = self._seconds * self.batcher.jobs_per_second
        if self.admitted >= min(done_in_time, _MAX_BATCHES * batch_size):
            raise OverloadedError

    @contextmanager
    def admitting(self, jobs: int) -> Iterator[None]:
        """Hold places for jobs, whether or not there is room."""
        self.admitted += jobs
        try:
            yield
        finally:
            self.admitted -= jobs

    @contextmanager
    def making_way(self) -> Iterator[None]:
        """Give up a job's place while it waits for something else, lest it keep others out."""
        self.admitted -= 1
        try:
            yield
        finally:
            self.admitted += 1
