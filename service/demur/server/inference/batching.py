"""Run concurrent requests together, taking whatever has arrived and never waiting for more."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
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
        self._waiting: dict[Kind, OrderedDict[asyncio.Future[list[Result]], list[Job]]] = {}
        self._thread = ThreadPoolExecutor(1, "network")
        self._draining: asyncio.Task[None] | None = None
        self._on_thread = False
        self._last_kind: Kind | None = None
        self._seconds_per_job = self._recent_jobs = self._recent_seconds = 0.0

    async def submit(self, kind: Kind, jobs: list[Job]) -> list[Result]:
        """The jobs run together. If this is cancelled before their batch starts, they never run."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[list[Result]] = loop.create_future()
        if (queue := self._waiting.get(kind)) is None:
            queue = self._waiting[kind] = OrderedDict()
        queue[future] = jobs
        self.depth += len(jobs)
        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        elif self._on_thread:  # Otherwise the next batch is about to be taken.
            self._on_depth()
        try:
            return await future
        except asyncio.CancelledError:
            self.depth -= len(queue.pop(future, ()))
            raise

    async def _drain(self) -> None:
        while self._waiting:
            await self._gather()
            kind = next(iter(self._waiting))
            batch = self._take(kind)
            self._on_depth()
            if batch:
                await self._answer(kind, batch)
                self._on_thread = False
            await asyncio.sleep(0)  # Send these answers, and read new requests.
        self._draining = None

    async def _gather(self) -> None:
        """Take in the requests that have already arrived. Each needs two turns of the loop."""
        before = 1  # A lone request is no sign of others, and should not wait.
        while before < self.depth < self.max_size:
            before = self.depth
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    def _take(self, kind: Kind) -> dict[asyncio.Future[list[Result]], list[Job]]:
        queue, batch, size = self._waiting.pop(kind), {}, 0
        while queue and (not size or size + len(next(iter(queue.values()))) <= self.max_size):
            future, jobs = queue.popitem(last=False)
            size += len(jobs)
            if not future.cancelled():
                batch[future] = jobs
        if queue:
            self._waiting[kind] = queue
        self.depth -= size
        return batch

    async def _answer(
        self, kind: Kind, batch: dict[asyncio.Future[list[Result]], list[Job]]
    ) -> None:
        jobs = list(chain.from_iterable(batch.values()))
        try:
            if kind == self._last_kind and len(jobs) * self._seconds_per_job < _INLINE_SECONDS:
                results = self._timed(kind, jobs)
            else:
                loop, self._on_thread = asyncio.get_running_loop(), True
                results = await loop.run_in_executor(self._thread, self._timed, kind, jobs)
        except Exception as error:
            for future in batch:
                if not future.cancelled():
                    future.set_exception(error)
        else:
            end = 0
            for future, own in batch.items():
                start, end = end, end + len(own)
                if not future.cancelled():
                    future.set_result(results[start:end])

    def _timed(self, kind: Kind, jobs: list[Job]) -> list[Result]:
        start = perf_counter()
        results = self._run(kind, jobs)
        seconds = perf_counter() - start
        self._last_kind, self._seconds_per_job = kind, seconds / len(jobs)
        self._recent_jobs = _MEMORY * self._recent_jobs + len(jobs)
        self._recent_seconds = _MEMORY * self._recent_seconds + seconds
        self.jobs_a_second = self._recent_jobs / self._recent_seconds
        return results
