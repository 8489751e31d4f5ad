"""The ASGI middleware that every HTTP request passes through.

The wrappers of `send` return its awaitable instead of awaiting it, which saves a coroutine for
each message.
"""

# Otherwise the wrappers' annotations would be evaluated for each request.
from __future__ import annotations

import itertools
import logging
import re
import secrets
from collections.abc import Awaitable, Callable
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.schema import milliseconds
from demur.server.http.probes import PROBE_PATHS
from demur.server.metrics import Metrics

_ID_HEADER = b"x-request-id"
_VALID_ID = re.compile(rb"[!-~]{1,128}")
_UNLOGGED_ROUTES = frozenset({*PROBE_PATHS, "/metrics"})

log = logging.getLogger("demur")


class ExpectMiddleware:
    """Closes the connection after answering `Expect: 100-continue` without asking for the body.

    The client then never sends that body, and its next request would be taken for it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        for name, _ in scope["headers"]:
            if name == b"expect":
                return self._close_unless_read(scope, receive, send)
        return self._app(scope, receive, send)

    async def _close_unless_read(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked_for_body = False

        def receive_and_note() -> Awaitable[Message]:
            nonlocal asked_for_body
            asked_for_body = True
            return receive()

        def send_and_close(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start" and not asked_for_body:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            return send(message)

        await self._app(scope, receive_and_note, send_and_close)


class RequestIdMiddleware:
    """Puts the client's request id, or a new one, in `scope["request_id"]` and in the response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._prefix = secrets.token_hex(6)
        self._numbers = itertools.count()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(_ID_HEADER)
        if given and _VALID_ID.fullmatch(given):
            request_id = given.decode()
        else:
            request_id = f"{self._prefix}-{next(self._numbers):x}"
        scope["request_id"] = request_id

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (_ID_HEADER, request_id.encode())]
            return send(message)

        await self._app(scope, receive, send_with_id)


class AccessLogMiddleware:
    """Counts each request when its response starts, and logs it too if `writes_log` is set.

    `route_of` returns the path template under which a request is counted.
    """

    def __init__(
        self, app: ASGIApp, route_of: Callable[[Scope], str], metrics: Metrics, writes_log: bool
    ) -> None:
        self._app = app
        self._route_of = route_of
        self._metrics = metrics
        self._writes_log = writes_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = perf_counter()

        def send_and_record(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                self._record(scope, message["status"], started)
            return send(message)

        await self._app(scope, receive, send_and_record)

    def _record(self, scope: Scope, status: int, started: float) -> None:
        route = self._route_of(scope)
        self._metrics.request_counter(route, status).inc()
        if self._writes_log and route not in _UNLOGGED_ROUTES:
            fields = {
                "request_id": scope["request_id"],
                "method": scope["method"],
                "path": scope["path"],
                "status": status,
                "duration_ms": milliseconds(perf_counter() - started),
            }
            log.info("request", extra={"fields": fields})
