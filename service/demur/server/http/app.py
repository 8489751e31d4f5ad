"""The ASGI app: what every request goes through."""

import asyncio
import itertools
import logging
import re
import secrets
from functools import partial
from time import perf_counter

from fastapi import Request
from starlette.types import Message, Receive, Scope, Send

from demur.errors import DemurError, OverloadedError
from demur.schema import milliseconds
from demur.server.http import openapi
from demur.server.http.intake import Intake
from demur.server.http.keys import PROBES, Keys
from demur.server.http.probes import Probes
from demur.server.http.responses import error_response
from demur.server.http.routes import Endpoint, all_routes, upload_routes
from demur.server.http.v1 import V1
from demur.server.http.v2 import V2
from demur.server.inference.decoders import Decoders
from demur.server.inference.repository import ModelRepository
from demur.server.metrics import Metrics
from demur.server.settings import Settings

_REFUSAL_SECONDS = 0.05
_REQUEST_ID = re.compile(rb"[!-~]{1,128}")
_UNLOGGED = frozenset({*PROBES, "/metrics"})

log = logging.getLogger("demur")


class Service:
    """It takes predictions straight to their endpoints, because FastAPI's middleware and routing
    cost as much as a small network does."""

    def __init__(self, settings: Settings, threads: int) -> None:
        self._metrics, self._keys = Metrics(), Keys(settings.api_keys)
        self._logs_requests = settings.log_format == "json"
        self._ids = map(f"{secrets.token_hex(6)}-{{:x}}".format, itertools.count())
        tenth = settings.memory_mib * 2**20 // 10
        intake = Intake(3 * tenth, settings.body_seconds)
        decoders = Decoders(threads, 7 * tenth)
        self.catalogue = ModelRepository(settings, threads, decoders, self._metrics)
        self.probes = Probes(self._metrics)
        v1 = V1(self.catalogue, intake, decoders, settings.queue_seconds)
        v2 = V2(self.catalogue, intake)
        self._uploads, self._api = upload_routes(v1, v2), all_routes(v1, v2, self.probes)
        if self._keys:
            openapi.require_key(self._api.openapi())
        self._lay_shortcuts()
        self.catalogue.watch(self._lay_shortcuts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._api(scope, receive, send)
            return
        given = dict(scope["headers"]).get(b"x-request-id")
        scope["request_id"] = (
            given.decode() if given and _REQUEST_ID.fullmatch(given) else next(self._ids)
        )
        shortcut = self._shortcuts.get(scope["path"]) if scope["method"] == "POST" else None
        route, endpoint, scope["path_params"] = shortcut or ("other", None, {})
        request, start, overloaded = Request(scope, receive), perf_counter(), False
        try:
            self._keys.check(scope)
            response = endpoint and await endpoint(request)
        except Exception as error:
            response = error_response(request, error)
            overloaded = isinstance(error, OverloadedError)
            if isinstance(error, DemurError):
                error.detached()  # Or a reference cycle would keep the upload in memory.
        if response is None:
            await self._api(scope, receive, partial(self._send_noted, scope, send, start))
            return
        if overloaded:  # Clients that retry at once would otherwise spend the cores on refusals.
            await asyncio.sleep(_REFUSAL_SECONDS)
        self._note(scope, route, response.status_code, response.raw_headers, start)
        await response(scope, receive, send)

    async def _send_noted(self, scope: Scope, send: Send, start: float, message: Message) -> None:
        if message["type"] == "http.response.start":
            route = getattr(scope.get("route"), "path", "other")
            message["headers"] = [*message["headers"]]
            self._note(scope, route, message["status"], message["headers"], start)
        await send(message)

    def _note(
        self,
        scope: Scope,
        route: str,
        status: int,
        headers: list[tuple[bytes, bytes]],
        start: float,
    ) -> None:
        headers.append((b"x-request-id", scope["request_id"].encode()))
        self._metrics.requests(route, status).inc()
        if self._logs_requests and route not in _UNLOGGED:
            fields = {name: scope[name] for name in ("request_id", "method", "path")}
            fields |= {"status": status, "duration_ms": milliseconds(perf_counter() - start)}
            log.info("request", extra={"fields": fields})

    def _lay_shortcuts(self) -> None:
        shortcuts: dict[str, tuple[str, Endpoint, dict[str, str]]] = {}
        for route, endpoint in self._uploads.items():
            for name in self.catalogue.pipelines:
                parameters = {"name": name} if "{name}" in route else {}
                shortcuts[route.format(name=name)] = route, endpoint, parameters
            for status in (200, 500, 503):  # So that a rate sees the first of each.
                self._metrics.requests(route, status)
        self._shortcuts = shortcuts
