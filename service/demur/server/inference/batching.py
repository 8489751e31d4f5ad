"""Run concurrent requests together, taking whatever has arrived and never waiting for more."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Generic, TypeVar

Kind = TypeVar("Kind", bound=Hashable)
Job = TypeVar("Job")
Result = TypeVar("Result")

_INLINE_SECONDS = 0.01
_DECAY = 0.8
"""How much of the earlier batches' timing each new batch keeps."""


@dataclass(eq=False, slots=True)
class _Submission(Generic[Job, Result]):
    jobs: list[Job]
    size: int
    results: asyncio.Future[list[Result]]


class Batcher(Generic[Kind, Job, Result]):
    """A queue in which jobs of one kind share a batch, and kinds take turns.

    A batch runs on a thread, so that the event loop stays free, unless its kind has lately been
    so quick that passing the GIL to and fro would cost more than the work. So all jobs of a kind
    must take about as long as each other.

    Args:
        run: Returns a result for each job of a batch.
        max_size: The most jobs in a batch, unless one submission alone has more.
        on_depth: Called when `depth`, the number of waiting jobs, is worth reading again.
        reserve: Returns a context that holds what a kind's batch needs while it runs on the thread.
    """

    def __init__(
        self,
        run: Callable[[Kind, list[Job]], list[Result]],
        max_size: int,
        on_depth: Callable[[], None],
        reserve: Callable[[Kind], AbstractAsyncContextManager[object]] = nullcontext,
    ) -> None:
        self.depth = 0
        self.max_size = max_size
        self.jobs_per_second = 0.0
        self._run = run
        self._on_depth = on_depth
        self._reserve = reserve
        # Each kind's submissions are an ordered set, which a cancelled one can quickly leave.
        self._waiting: dict[Kind, OrderedDict[_Submission[Job, Result], None]] = {}
        self._thread = ThreadPoolExecutor(1, "network")
        self._draining: asyncio.Task[None] | None = None
        self._thread_is_busy = False
        self._last_kind: Kind | None = None
        self._last_seconds_per_job = 0.0
        self._recent_jobs = 0.0
        self._recent_seconds = 0.0

    def resize(self, max_size: int) -> None:
        """Prepare for the work of another version, and let go of the last one's."""
        self.max_size = max_size
        self._last_kind = None

    async def submit(self, kind: Kind, jobs: list[Job], size: int | None = None) -> list[Result]:
        """Run jobs in one batch. If this is cancelled before the batch starts, they never run.

        Args:
            kind: Which other jobs they may share the batch with.
            jobs: What to run.
            size: How many jobs they count as, if they are larger than the usual ones.
        """
        loop = asyncio.get_running_loop()
        submission: _Submission[Job, Result]
        submission = _Submission(jobs, size or len(jobs), loop.create_future())
        queue = self._waiting.get(kind)
        if queue is None:
            queue = OrderedDict()
            self._waiting[kind] = queue
        queue[submission] = None
        self.depth += submission.size

        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        elif self._thread_is_busy:  # Otherwise the next batch is about to be taken.
            self._on_depth()

        try:
            return await submission.results
        except asyncio.CancelledError:
            if submission in queue:
                del queue[submission]
                self.depth -= submission.size
            raise

    async def _drain(self) -> None:
        while self._waiting:
            await self._let_arrivals_in()
            kind = next(iter(self._waiting))
            batch = self._take_batch(kind)
            self._on_depth()
            if batch:
                await self._answer(kind, batch)
            await asyncio.sleep(0)  # Send these answers, and read new requests.
        self._draining = None

    async def _let_arrivals_in(self) -> None:
        """Let the requests that have already arrived join. Each needs two turns of the loop."""
        previous_depth = 1  # A lone request is no sign of others, and should not wait.
        while previous_depth < self.depth < self.max_size:
            previous_depth = self.depth
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    def _take_batch(self, kind: Kind) -> list[_Submission[Job, Result]]:
        """Take a kind's oldest submissions, and send the kind to the back of the line."""
        queue = self._waiting.pop(kind)
        batch = []
        size = 0
        while queue:
            oldest = next(iter(queue))
            if size > 0 and size + oldest.size > self.max_size:
                break
            del queue[oldest]
            size += oldest.size
            if not oldest.results.cancelled():
                batch.append(oldest)
        if queue:
            self._waiting[kind] = queue
        self.depth -= size
        return batch

    async def _answer(self, kind: Kind, batch: list[_Submission[Job, Result]]) -> None:
        jobs = []
        size = 0
        for submission in batch:
            jobs += submission.jobs
            size += submission.size
        try:
            if self._is_quick(kind, size):
                results = self._run_timed(kind, jobs, size)
            else:
                results = await self._run_on_thread(kind, jobs, size)
        except Exception as error:
            for submission in batch:
                if not submission.results.cancelled():
                    submission.results.set_exception(error)
            return

        start = 0
        for submission in batch:
            end = start + len(submission.jobs)
            if not submission.results.cancelled():
                submission.results.set_result(results[start:end])
            start = end

    def _is_quick(self, kind: Kind, size: int) -> bool:
        expected_seconds = size * self._last_seconds_per_job
        return kind == self._last_kind and expected_seconds < _INLINE_SECONDS

    async def _run_on_thread(self, kind: Kind, jobs: list[Job], size: int) -> list[Result]:
        loop = asyncio.get_running_loop()
        self._thread_is_busy = True
        try:
            async with self._reserve(kind):
                return await loop.run_in_executor(self._thread, self._run_timed, kind, jobs, size)
        finally:
            self._thread_is_busy = False

    def _run_timed(self, kind: Kind, jobs: list[Job], size: int) -> list[Result]:
        started = perf_counter()
        results = self._run(kind, jobs)
        seconds = perf_counter() - started

        self._last_kind = kind
        self._last_seconds_per_job = seconds / size
        self._recent_jobs = _DECAY * self._recent_jobs + size
        self._recent_seconds = _DECAY * self._recent_seconds + seconds
        self.jobs_per_second = self._recent_jobs / self._recent_seconds
        return results
