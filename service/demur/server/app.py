"""The ASGI app: what every request goes through, and the table of routes."""

import asyncio
import itertools
import logging
import re
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from time import perf_counter

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send
from typing_extensions import TypedDict

from demur.bundle import artifacts_folder
from demur.errors import DemurError, OverloadedError, UnavailableError
from demur.schema import milliseconds
from demur.server import openapi
from demur.server.catalogue import Catalogue
from demur.server.decoders import Decoders
from demur.server.intake import Intake
from demur.server.keys import PROBES, STATIC_FILES, Keys
from demur.server.metrics import Metrics
from demur.server.responses import error_response
from demur.server.settings import Settings
from demur.server.v1 import V1
from demur.server.v2 import V2

_PAGE = Path(__file__).with_name("page")
_PAGE_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:"}
_INPUT = "/v1/models/{name}/input"
_REFUSAL_SECONDS = 0.05
_REQUEST_ID = re.compile(rb"[!-~]{1,128}")
_UNLOGGED = frozenset({*PROBES, "/metrics"})

Endpoint = Callable[[Request], Awaitable[Response]]

log = logging.getLogger("demur")


class Status(TypedDict):
    status: str


class Service:
    """It takes predictions straight to their endpoints, because FastAPI's middleware and routing
    cost as much as a small network does."""

    def __init__(self, settings: Settings, threads: int) -> None:
        self.draining = False
        self._metrics, self._keys = Metrics(), Keys(settings.api_keys)
        self._logs_requests = settings.log_format == "json"
        self._ids = map(f"{secrets.token_hex(6)}-{{:x}}".format, itertools.count())
        tenth = settings.memory_mib * 2**20 // 10
        intake = Intake(3 * tenth, settings.body_seconds)
        decoders = Decoders(threads, 7 * tenth)
        self.catalogue = Catalogue(settings, threads, decoders, self._metrics)
        self._v1 = V1(self.catalogue, intake, decoders, settings.queue_seconds)
        self._v2 = V2(self.catalogue, intake)
        self._api = self._routes()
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
            response, overloaded = (
                error_response(request, error),
                isinstance(error, OverloadedError),
            )
            if isinstance(error, DemurError):
                error.detached()  # Or a reference cycle would keep the upload in memory.
        if response is None:
            await self._api(scope, receive, partial(self._send_noted, scope, send, start))
            return
        if overloaded:  # Clients that retry at once would otherwise spend the cores on refusals.
            await asyncio.sleep(_REFUSAL_SECONDS)
        self._note(scope, route, response.status_code, response.raw_headers, start)
        await response(scope, receive, send)

    async def liveness(self) -> Status:
        """Answers whenever a worker can."""
        return {"status": "ok"}

    async def readiness(self) -> Status:
        """Answers 200 from when every worker is warm until the service is told to stop."""
        if self.draining:
            raise UnavailableError("The service is stopping.", "draining")
        return {"status": "ready"}

    async def live(self) -> dict[str, bool]:
        """As /healthz."""
        return {"live": bool(await self.liveness())}

    async def ready(self) -> dict[str, bool]:
        """As /readyz."""
        return {"ready": bool(await self.readiness())}

    def metrics(self) -> Response:
        """Prometheus metrics, added up over all workers."""
        return Response(self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def _send_noted(self, scope: Scope, send: Send, start: float, message: Message) -> None:
        if message["type"] == "http.response.start":
            route, message["headers"] = (
                getattr(scope.get("route"), "path", "other"),
                [*message["headers"]],
            )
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
        for route, endpoint in self._posts().items():
            for name in self.catalogue.pipelines:
                parameters = {"name": name} if "{name}" in route else {}
                shortcuts[route.format(name=name)] = route, endpoint, parameters
            for status in (200, 500, 503):  # So that a rate sees the first of each.
                self._metrics.requests(route, status)
        self._shortcuts = shortcuts

    def _posts(self) -> dict[str, Endpoint]:
        v1 = self._v1
        kinds = {"": v1.predict, "/batch": v1.predict_batch, "/fused": v1.predict_fused}
        return {
            f"{model}/predict{kind}": endpoint
            for model in ("/v1", "/v1/models/{name}")
            for kind, endpoint in kinds.items()
        } | {_INPUT: v1.model_input, "/v2/models/{name}/infer": self._v2.infer}

    def _routes(self) -> FastAPI:
        api = FastAPIOffline(
            title="demur",
            summary="Classifies an image, and says when not to trust the answer.",
            version=version("demur"),
            redoc_url=None,
            static_url=STATIC_FILES,
            exception_handlers=dict.fromkeys((DemurError, HTTPException, 500), error_response),
        )
        v1, v2, missing, stopping = (
            self._v1,
            self._v2,
            openapi.failures([404, 422]),
            openapi.failures([503]),
        )
        for route, endpoint in self._posts().items():
            if "/predict" in route:
                api.add_api_route(route, endpoint, **openapi.prediction_route(route))
        api.add_api_route(_INPUT, v1.model_input, **openapi.input_route(_INPUT))
        api.get(
            "/v1/models/{name}/report",
            tags=["Models"],
            responses=missing,
            response_class=HTMLResponse,
        )(v1.model_report)
        api.get("/v1/models", tags=["Models"])(v1.list_models)
        api.get("/v1/models/{name}", tags=["Models"], responses=missing)(v1.describe_model)
        api.get("/healthz", tags=["Operations"])(self.liveness)
        api.get("/readyz", tags=["Operations"], responses=stopping)(self.readiness)
        api.get("/metrics", tags=["Operations"], response_class=PlainTextResponse)(self.metrics)
        api.get("/v2", tags=[openapi.V2])(v2.server_metadata)
        api.get("/v2/health/live", tags=[openapi.V2])(self.live)
        api.get("/v2/health/ready", tags=[openapi.V2], responses=stopping)(self.ready)
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            for path, get in {model: v2.model_metadata, f"{model}/ready": v2.model_ready}.items():
                api.add_api_route(path, get, **openapi.protocol_route(path))
            api.add_api_route(path := f"{model}/infer", v2.infer, **openapi.protocol_route(path))
        api.get("/", include_in_schema=False)(
            lambda: FileResponse(_PAGE / "index.html", headers=_PAGE_POLICY)
        )
        api.mount("/page", StaticFiles(directory=_PAGE))
        api.mount("/samples", StaticFiles(directory=artifacts_folder() / "samples"))
        if self._keys:
            openapi.require_key(api.openapi())
        return api
