"""One request's hold on the server: the memory of its body, its time, and its client's presence."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Self

from starlette.requests import ClientDisconnect, Request

from demur.errors import DemurError, OverloadedError, TooLargeError, TooSlowError
from demur.server.budget import Budget

MAX_BODY_BYTES = 256 * 2**20
_SMALL_BODY_BYTES = 2**20
_EARNEST_BYTES = 2**18
"""A large body gets room for all of itself only once this much has come."""
_BYTES_A_REQUEST = 8192
_GRACE_SHARE = 0.1
_WATCH_SECONDS = 0.1


class Intake:
    """What all requests share. Small bodies have memory of their own, so they never wait."""

    def __init__(self, memory: int, body_seconds: float) -> None:
        self.small = Budget(memory // 5)
        self.large = Budget(memory * 4 // 5, backlog=memory)
        self.body_seconds = body_seconds


class Exchange:
    """Cancels the work inside its `with` block if the client stalls or leaves."""

    def __init__(self, request: Request, intake: Intake) -> None:
        self.headers: dict[bytes, bytes] = dict(request.scope["headers"])
        self.declared = int(self.headers.get(b"content-length", 0))
        self._receive = request.receive
        self._intake = intake
        self._budget, self._held = intake.small, 0
        self._deadline: float | None = math.inf
        """For the next part of the body; None once all of it is here."""
        self._fault: Exception | None = None

    def __enter__(self) -> Self:
        work = asyncio.current_task()
        assert work is not None
        # Most requests are over before a watcher would be worth its cost.
        self._watcher: asyncio.TimerHandle | asyncio.Task[None]
        self._watcher = asyncio.get_running_loop().call_later(
            _WATCH_SECONDS, self._start_watching, work
        )
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watcher.cancel()
        self._budget.give(self._held)
        if kind is asyncio.CancelledError and self._fault:
            raise self._fault from None

    async def read(self, feed: Callable[[bytes], None]) -> None:
        size, start, allowed = 0, monotonic(), self._intake.body_seconds
        self._check_size(self.declared)
        # The other half lets bodies that have begun finish, instead of all failing halfway.
        if self._intake.small.used > self._intake.small.capacity / 2:
            raise OverloadedError
        while True:
            # A body that is too far behind to finish in time gives up its memory early.
            due = _GRACE_SHARE + size / (self.declared or _SMALL_BODY_BYTES)
            self._deadline = start + allowed * min(1, due)
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            if chunk := message.get("body", b""):
                self._check_size(size := size + len(chunk))
                feed(chunk)
            if self._budget is self._intake.large:
                if size > self._held:
                    self._hold(min(2 * size, MAX_BODY_BYTES))
            elif size < _EARNEST_BYTES or max(size, self.declared) <= _SMALL_BODY_BYTES:
                self._hold(size + _BYTES_A_REQUEST)
            else:
                # A chunked body does not state its length, so it is taken to be half done.
                start += await self._wait_for_room(self.declared or 2 * size)
            if not message.get("more_body"):
                self._deadline = None
                return

    def _check_size(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise body_too_large("The request's body", MAX_BODY_BYTES)

    def _hold(self, amount: int) -> None:
        self._budget.enlarge(self._held, amount)
        self._held = amount

    async def _wait_for_room(self, amount: int) -> float:
        """Returns the seconds waited, in which the client could send nothing."""
        self._budget.give(self._held)
        self._held, self._deadline, start = 0, math.inf, monotonic()
        await self._intake.large.take(amount)
        self._budget, self._held = self._intake.large, amount
        return monotonic() - start

    def _start_watching(self, work: asyncio.Task[object]) -> None:
        self._watcher = asyncio.create_task(self._watch(work))

    async def _watch(self, work: asyncio.Task[object]) -> None:
        while self._deadline is not None and monotonic() < self._deadline:
            await asyncio.sleep(_WATCH_SECONDS)
        if self._deadline is None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self._fault = ClientDisconnect()
        else:
            self._fault = TooSlowError(
                f"The body is arriving too slowly: all of it must be sent, at a steady pace, "
                f"within {self._intake.body_seconds:g} s.",
                "body_too_slow",
            )
        work.cancel()


def body_too_large(what: str, limit: int) -> DemurError:
    return TooLargeError(
        f"{what} is over {limit // 2**20} MiB: send less at once.", "body_too_large"
    )
