"""Run concurrent requests together, taking whatever is waiting and never waiting for more."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Generic, TypeVar

Job = TypeVar("Job")
Kind = TypeVar("Kind", bound=Hashable)
Result = TypeVar("Result")

_INLINE_SECONDS = 0.01
_MEMORY = 0.8
"""How much of the earlier batches' timing each new batch keeps."""


class Batcher(Generic[Kind, Job, Result]):
    """Jobs of one kind share a batch, and kinds take turns.

    A batch runs on a thread, so that the event loop stays free, unless its kind has lately been
    so quick that passing the GIL to and fro would cost more than the work.
    """

    def __init__(
        self,
        run: Callable[[Kind, list[Job]], list[Result]],
        max_size: int,
        on_depth: Callable[[], None],
    ) -> None:
        self.depth = 0
        self.max_size = max_size
        self.jobs_a_second = 0.0
        self._run = run
        self._on_depth = on_depth
        self._waiting: dict[Kind, OrderedDict[asyncio.Future[Result], Job]] = {}
        self._thread = ThreadPoolExecutor(1, "network")
        self._draining: asyncio.Task[None] | None = None
        self._last_kind: Kind | None = None
        self._seconds_per_job = self._recent_jobs = self._recent_seconds = 0.0

    async def submit(self, kind: Kind, job: Job) -> Result:
        """If this is cancelled before its batch starts, the job never runs."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        if (queue := self._waiting.get(kind)) is None:
            queue = self._waiting[kind] = OrderedDict()
        queue[future] = job
        self.depth += 1
        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        else:
            self._on_depth()
        try:
            return await future
        except asyncio.CancelledError:
            if future in queue:
                del queue[future]
                self.depth -= 1
            raise

    async def _drain(self) -> None:
        while self._waiting:
            kind = next(iter(self._waiting))
            queue = self._waiting.pop(kind)
            batch = [queue.popitem(last=False) for _ in range(min(len(queue), self.max_size))]
            if queue:
                self._waiting[kind] = queue
            self.depth -= len(batch)
            self._on_depth()
            if wanted := {future: job for future, job in batch if not future.cancelled()}:
                await self._answer(kind, wanted)
            await asyncio.sleep(0)  # Send these answers, and read new requests.
        self._draining = None

    async def _answer(self, kind: Kind, batch: dict[asyncio.Future[Result], Job]) -> None:
        jobs = list(batch.values())
        try:
            if kind == self._last_kind and len(jobs) * self._seconds_per_job < _INLINE_SECONDS:
                results = self._timed(kind, jobs)
            else:
                loop = asyncio.get_running_loop()
                results = await loop.run_in_executor(self._thread, self._timed, kind, jobs)
        except Exception as error:
            for future in batch:
                if not future.cancelled():
                    future.set_exception(error)
        else:
            for future, result in zip(batch, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)

    def _timed(self, kind: Kind, jobs: list[Job]) -> list[Result]:
        start = perf_counter()
        results = self._run(kind, jobs)
        seconds = perf_counter() - start
        self._last_kind, self._seconds_per_job = kind, seconds / len(jobs)
        self._recent_jobs = _MEMORY * self._recent_jobs + len(jobs)
        self._recent_seconds = _MEMORY * self._recent_seconds + seconds
        self.jobs_a_second = self._recent_jobs / self._recent_seconds
        return results
