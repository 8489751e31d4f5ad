"""Run concurrent requests together, taking whatever has arrived and never waiting for more."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from time import perf_counter
from typing import Generic, TypeVar

Kind = TypeVar("Kind", bound=Hashable)
Job = TypeVar("Job")
Result = TypeVar("Result")

# Each submission's jobs, by the future that gets their results, in the order of arrival.
_Submissions = OrderedDict[asyncio.Future[list[Result]], list[Job]]

_INLINE_SECONDS = 0.01
_DECAY = 0.8
"""How much of the earlier batches' timing each new batch keeps."""


class Batcher(Generic[Kind, Job, Result]):
    """A queue in which jobs of one kind share a batch, and kinds take turns.

    A batch runs on a thread, so that the event loop stays free, unless its kind has lately been
    so quick that passing the GIL to and fro would cost more than the work. So all jobs of a kind
    must take about as long as each other.

    Args:
        run: Returns a result for each job of a batch.
        max_size: The most jobs in a batch, unless one submission alone has more.
        on_depth: Called when `depth`, the number of waiting jobs, is worth reading again.
    """

    def __init__(
        self,
        run: Callable[[Kind, list[Job]], list[Result]],
        max_size: int,
        on_depth: Callable[[], None],
    ) -> None:
        self.depth = 0
        self.max_size = max_size
        self.jobs_per_second = 0.0
        self._run = run
        self._on_depth = on_depth
        self._waiting: dict[Kind, _Submissions[Result, Job]] = {}
        self._thread = ThreadPoolExecutor(1, "network")
        self._draining: asyncio.Task[None] | None = None
        self._thread_is_busy = False
        self._last_kind: Kind | None = None
        self._last_seconds_per_job = 0.0
        self._recent_jobs = 0.0
        self._recent_seconds = 0.0

    async def submit(self, kind: Kind, jobs: list[Job]) -> list[Result]:
        """Run jobs in one batch. If this is cancelled before the batch starts, they never run."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[list[Result]] = loop.create_future()
        queue = self._waiting.get(kind)
        if queue is None:
            queue = OrderedDict()
            self._waiting[kind] = queue
        queue[future] = jobs
        self.depth += len(jobs)

        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        elif self._thread_is_busy:  # Otherwise the next batch is about to be taken.
            self._on_depth()

        try:
            return await future
        except asyncio.CancelledError:
            if future in queue:
                del queue[future]
                self.depth -= len(jobs)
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

    def _take_batch(self, kind: Kind) -> _Submissions[Result, Job]:
        """Take a kind's oldest submissions, and send the kind to the back of the line."""
        queue = self._waiting.pop(kind)
        batch: _Submissions[Result, Job] = OrderedDict()
        size = 0
        while queue:
            oldest = next(iter(queue))
            jobs = queue[oldest]
            if size > 0 and size + len(jobs) > self.max_size:
                break
            del queue[oldest]
            size += len(jobs)
            if not oldest.cancelled():
                batch[oldest] = jobs
        if queue:
            self._waiting[kind] = queue
        self.depth -= size
        return batch

    async def _answer(self, kind: Kind, batch: _Submissions[Result, Job]) -> None:
        jobs = list(chain.from_iterable(batch.values()))
        try:
            if self._is_quick(kind, len(jobs)):
                results = self._run_timed(kind, jobs)
            else:
                results = await self._run_on_thread(kind, jobs)
        except Exception as error:
            for future in batch:
                if not future.cancelled():
                    future.set_exception(error)
            return

        start = 0
        for future, own_jobs in batch.items():
            end = start + len(own_jobs)
            if not future.cancelled():
                future.set_result(results[start:end])
            start = end

    def _is_quick(self, kind: Kind, job_count: int) -> bool:
        expected_seconds = job_count * self._last_seconds_per_job
        return kind == self._last_kind and expected_seconds < _INLINE_SECONDS

    async def _run_on_thread(self, kind: Kind, jobs: list[Job]) -> list[Result]:
        loop = asyncio.get_running_loop()
        self._thread_is_busy = True
        try:
            return await loop.run_in_executor(self._thread, self._run_timed, kind, jobs)
        finally:
            self._thread_is_busy = False

    def _run_timed(self, kind: Kind, jobs: list[Job]) -> list[Result]:
        started = perf_counter()
        results = self._run(kind, jobs)
        seconds = perf_counter() - started

        self._last_kind = kind
        self._last_seconds_per_job = seconds / len(jobs)
        self._recent_jobs = _DECAY * self._recent_jobs + len(jobs)
        self._recent_seconds = _DECAY * self._recent_seconds + seconds
        self.jobs_per_second = self._recent_jobs / self._recent_seconds
        return results
