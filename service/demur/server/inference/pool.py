"""Threads whose time is shared fairly among the models."""

import os
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, TypeVar

from demur.server.inference.budget import Owner

_NICENESS = 4
_CREDIT_SECONDS = 0.25
"""How much time an owner can save up by having no work."""

Result = TypeVar("Result")
_Job = tuple[Future[Any], Callable[[], Any]]


class FairPool:
    """A pool in which each owner's work waits in order, and the one that has run least goes next.

    Args:
        threads: How many jobs may run at once.
        name: What the threads are called.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name, _lower_priority)
        self._lock = threading.Lock()
        self._waiting: dict[Owner, deque[_Job]] = {}
        self._seconds: defaultdict[Owner, float] = defaultdict(float)
        # What the busy owners have run for. One that has been idle rejoins them here.
        self._level = 0.0

    def submit(self, owner: Owner, work: Callable[[], Result]) -> Future[Result]:
        """Queue a call. If its future is cancelled before its turn, it never runs."""
        future: Future[Result] = Future()
        with self._lock:
            if owner not in self._waiting:
                self._waiting[owner] = deque()
                self._seconds[owner] = max(self._seconds[owner], self._level - _CREDIT_SECONDS)
            self._waiting[owner].append((future, work))
        # A thread chooses its job only when it is free, so this may run another owner's.
        self._threads.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        with self._lock:
            owner = min(self._waiting, key=lambda waiting: self._seconds[waiting])
            self._level = max(self._level, self._seconds[owner])
            future, work = self._waiting[owner].popleft()
            if not self._waiting[owner]:
                del self._waiting[owner]
        if not future.set_running_or_notify_cancel():
            return

        started = perf_counter()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
            del future  # Or the error's traceback would keep the upload alive in a cycle.
        with self._lock:
            self._seconds[owner] += perf_counter() - started


def _lower_priority() -> None:
    """Let the event loop come first for a core, so that probes and refusals stay quick."""
    if sys.platform == "linux":  # Elsewhere this would affect the whole process.
        os.nice(_NICENESS)
