"""One request's hold on the server: the memory of its body, its time, and its client's presence."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Self

from starlette.requests import ClientDisconnect, Request

from demur.errors import DemurError, TooLargeError, TooSlowError
from demur.schema import MAX_BODY_BYTES
from demur.server.http.intake import SMALL_BYTES, Claim, Intake

_GRACE_SHARE = 0.1
_WATCH_SECONDS = 0.1


class BodyReader:
    """Cancels the work inside its `with` block if the client stalls or leaves."""

    def __init__(self, request: Request, intake: Intake) -> None:
        self.headers: dict[bytes, bytes] = dict(request.scope["headers"])
        self.declared = int(self.headers.get(b"content-length", 0))
        self._receive = request.receive
        self._body_seconds = intake.body_seconds
        _check_size(self.declared)
        self._claim = Claim(intake, self.declared)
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
        self._claim.release()
        if kind is asyncio.CancelledError and self._fault:
            raise self._fault from None

    async def read(self, feed: Callable[[bytes], None]) -> None:
        size, start, more = 0, monotonic(), True
        while more:
            # A body that is too far behind to finish in time gives up its memory early.
            due = _GRACE_SHARE + size / (self.declared or SMALL_BYTES)
            self._deadline = start + self._body_seconds * min(1, due)
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, more = message.get("body", b""), message.get("more_body", False)
            if chunk:
                _check_size(size := size + len(chunk))
                feed(chunk)
            if not self._claim.covers(size):
                self._deadline, paused = math.inf, monotonic()
                await self._claim.wait_for(size)
                start += monotonic() - paused
        self._deadline = None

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
                f"within {self._body_seconds:g} s.",
                "body_too_slow",
            )
        work.cancel()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise body_too_large("The request's body", MAX_BODY_BYTES)


def body_too_large(what: str, limit: int) -> DemurError:
    return TooLargeError(
        f"{what} is over {limit // 2**20} MiB: send less at once.", "body_too_large"
    )
