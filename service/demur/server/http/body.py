"""Read a request's body within the limits on its size, its memory and its time."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Self

from starlette.requests import ClientDisconnect, Request

from demur.errors import DemurError, TooLargeError, TooSlowError
from demur.schema import MAX_BODY_BYTES
from demur.server.http.compression import Inflater, is_compressed
from demur.server.http.intake import SMALL_BYTES, Claim, Intake

_GRACE_SHARE = 0.1
"""How far a body may fall behind a steady pace, as a share of the time that it is allowed."""
_WATCH_SECONDS = 0.1


class BodyReader:
    """A context manager that holds the memory of a request's body, and watches its client.

    The work inside the `with` block is cancelled if the client stalls or leaves. A compressed body
    is read inflated, and the limits apply to that.

    Raises:
        DemurError: The body's compression is unsupported or damaged.
        TooLargeError: The body is over the limit.
        OverloadedError: There is no memory for the body.
        TooSlowError: The client stalled.
        ClientDisconnect: The client left.
    """

    def __init__(self, request: Request, intake: Intake) -> None:
        self.headers: dict[bytes, bytes] = dict(request.scope["headers"])
        self.declared_size = int(self.headers.get(b"content-length", 0))
        _check_size(self.declared_size)
        self._receive = request.receive
        content_encoding = self.headers.get(b"content-encoding")
        if content_encoding and is_compressed(content_encoding):
            self._receive = Inflater(request.receive).receive
            self.declared_size = 0  # As with a chunked body, only the end will tell.
        self._body_seconds = intake.body_seconds
        self._claim = Claim(intake, self.declared_size, request.path_params.get("name"))
        self._next_chunk_deadline = math.inf
        self._is_complete = False
        self._fault: Exception | None = None

    def __enter__(self) -> Self:
        work = asyncio.current_task()
        assert work is not None
        # Most requests are over before a watcher would be worth its cost.
        loop = asyncio.get_running_loop()
        self._watcher: asyncio.TimerHandle | asyncio.Task[None]
        self._watcher = loop.call_later(_WATCH_SECONDS, self._start_watching, work)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._watcher.cancel()
        self._claim.release()
        try:
            if self._fault and isinstance(error, asyncio.CancelledError):
                raise self._fault from error
        finally:
            # Both lead back here through a traceback. Such cycles would keep uploads in memory
            # until a collection, and make collections long enough to delay a probe.
            del self._watcher
            self._fault = None

    async def read(self, feed: Callable[[bytes], None]) -> None:
        """Pass each chunk of the body to `feed` as it arrives."""
        size = 0
        started = monotonic()
        more_body = True
        while more_body:
            # A body that is too far behind to finish in time gives up its memory early.
            progress = size / (self.declared_size or SMALL_BYTES)
            allowed_seconds = self._body_seconds * min(1, progress + _GRACE_SHARE)
            self._next_chunk_deadline = started + allowed_seconds

            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            more_body = message.get("more_body", False)
            if chunk:
                size += len(chunk)
                _check_size(size)
                feed(chunk)

            if not self._claim.try_grow(size):
                # The wait for memory is not the client's fault, so its clock stops.
                self._next_chunk_deadline = math.inf
                paused = monotonic()
                await self._claim.grow(size)
                started += monotonic() - paused
        self._is_complete = True

    def _start_watching(self, work: asyncio.Task[object]) -> None:
        self._watcher = asyncio.create_task(self._watch(work))

    async def _watch(self, work: asyncio.Task[object]) -> None:
        self._fault = await self._wait_for_fault()
        work.cancel()

    async def _wait_for_fault(self) -> Exception:
        while not self._is_complete:
            if monotonic() >= self._next_chunk_deadline:
                return TooSlowError(
                    "The body is arriving too slowly: all of it must be sent, at a steady pace, "
                    f"within {self._body_seconds:g} s.",
                    "body_too_slow",
                )
            await asyncio.sleep(_WATCH_SECONDS)
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return ClientDisconnect()


def body_too_large(what: str, limit: int) -> DemurError:
    """Return the error for a body, or the part of it that `what` names, of over `limit` bytes."""
    return TooLargeError(
        f"{what} is over {limit // 2**20} MiB: send less at once.", "body_too_large"
    )


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise body_too_large("The request's body", MAX_BODY_BYTES)
