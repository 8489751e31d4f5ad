"""Run concurrent requests together, taking whatever is waiting and never waiting for more."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Generic, TypeVar

Job = TypeVar("Job")
Kind = TypeVar("Kind", bound=Hashable)
Result = TypeVar("Result")

_INLINE_SECONDS = 0.01


class Batcher(Generic[Kind, Job, Result]):
    """Jobs of one kind share a batch, and kinds take turns.

    A batch runs on a thread, so that the event loop stays free, unless its kind has lately been
    so quick that passing the GIL to and fro would cost more than the work.
    """

    def __init__(
        self,
        run: Callable[[Kind, list[Job]], list[Result]],
        max_size: int,
        on_depth: Callable[[int], None],
    ) -> None:
        self.depth = 0
        self._run = run
        self._max_size = max_size
        self._on_depth = on_depth
        self._waiting: dict[Kind, deque[tuple[Job, asyncio.Future[Result]]]] = {}
        self._thread = ThreadPoolExecutor(1, "network")
        self._draining: asyncio.Task[None] | None = None
        self._last_kind: Kind | None = None
        self._seconds_per_job = 0.0

    def submit(self, kind: Kind, job: Job) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._waiting.setdefault(kind, deque()).append((job, future))
        self.depth += 1
        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        else:
            self._on_depth(self.depth)
        return future

    async def _drain(self) -> None:
        while self._waiting:
            kind = next(iter(self._waiting))
            queue = self._waiting.pop(kind)
            batch = [queue.popleft() for _ in range(min(len(queue), self._max_size))]
            if queue:
                self._waiting[kind] = queue
            self.depth -= len(batch)
            self._on_depth(self.depth)
            await self._answer(kind, batch)
            await asyncio.sleep(0)  # Send these answers, and read new requests.
        self._draining = None

    async def _answer(self, kind: Kind, batch: list[tuple[Job, asyncio.Future[Result]]]) -> None:
        jobs = [job for job, _ in batch]
        try:
            if kind == self._last_kind and len(jobs) * self._seconds_per_job < _INLINE_SECONDS:
                results = self._timed(kind, jobs)
            else:
                loop = asyncio.get_running_loop()
                results = await loop.run_in_executor(self._thread, self._timed, kind, jobs)
        except Exception as error:
            for _, future in batch:
                if not future.cancelled():
                    future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)

    def _timed(self, kind: Kind, jobs: list[Job]) -> list[Result]:
        start = perf_counter()
        results = self._run(kind, jobs)
        self._last_kind, self._seconds_per_job = kind, (perf_counter() - start) / len(jobs)
        return results
