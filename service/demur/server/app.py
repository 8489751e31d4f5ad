"""The routes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache, partial
from importlib.metadata import version
from urllib.parse import parse_qsl

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import Message, Receive, Scope, Send
from typing_extensions import TypedDict

from demur.errors import (
    DemurError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
    UnprocessableError,
)
from demur.manifest import Manifest
from demur.predictor import Predictor
from demur.schema import Options, failure
from demur.server import openapi
from demur.server.decoders import Decoders
from demur.server.exchange import Exchange
from demur.server.intake import Intake
from demur.server.keys import STATIC_FILES, Keys
from demur.server.metrics import Metrics
from demur.server.pipeline import Pipeline, Result
from demur.server.responses import error_response, json_response, npz_response
from demur.server.settings import Settings
from demur.server.uploads import read_files

_REFUSAL_SECONDS = 0.05

Endpoint = Callable[[Request], Awaitable[Response]]


class Model(Manifest):
    """A bundle in service: its manifest, and where it runs."""

    name: str
    hardware: str = Field(description="What runs the network and the sampling.")


class Models(TypedDict):
    models: list[Model]


class Status(TypedDict):
    status: str


class Service:
    """The ASGI app. It counts requests, and takes predictions straight to their endpoints,
    because FastAPI's middleware and routing cost as much as a small network does."""

    def __init__(self, predictors: Sequence[Predictor], settings: Settings, threads: int) -> None:
        self.draining = False
        self._metrics = Metrics()
        self._keys = Keys(settings.api_keys)
        tenth = settings.memory_mib * 2**20 // 10
        self._intake, decoders = Intake(3 * tenth), Decoders(threads, 7 * tenth)
        self._body_seconds = settings.body_seconds
        self._pipelines = {
            p.name: Pipeline(p, decoders, self._metrics, settings.queue_seconds) for p in predictors
        }
        for pipeline in self._pipelines.values():
            pipeline.warm_up()
        self._shortcuts: dict[str, tuple[str, Endpoint, dict[str, str]]] = {}
        self._api = self._routes()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._api(scope, receive, send)
            return
        shortcut = self._shortcuts.get(scope["path"]) if scope["method"] == "POST" else None
        route, endpoint, scope["path_params"] = shortcut or ("other", None, {})
        request = Request(scope, receive)
        try:
            self._keys.check(scope)
            response = endpoint and await endpoint(request)
        except Exception as error:
            response = error_response(request, error)
            if isinstance(error, DemurError):
                error.detached()  # Or a reference cycle would keep the upload in memory.
        if response is None:
            await self._api(scope, receive, partial(self._send_and_count, scope, send))
        else:
            self._metrics.requests(route, response.status_code).inc()
            await response(scope, receive, send)

    async def _send_and_count(self, scope: Scope, send: Send, message: Message) -> None:
        if message["type"] == "http.response.start":
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests(route, message["status"]).inc()
        await send(message)

    async def predict(self, request: Request) -> Response:
        """Send the file as the raw body, as the multipart field `file`, or as base64 in JSON. A
        model of two frames takes two fields."""
        options, as_npz = _options(request.scope["query_string"])
        (result,) = await self._results(request, options, single=True)
        if isinstance(result, DemurError):
            return error_response(request, result)
        return npz_response(result) if as_npz else json_response(result)

    async def predict_batch(self, request: Request) -> Response:
        """Send each image as a multipart field `file`, or a list of base64 in JSON. One that fails
        does not fail the rest."""
        options, as_npz = _options(request.scope["query_string"])
        if as_npz:
            raise UnprocessableError(
                "format=npz gives one answer: use …/predict.", "invalid_option"
            )
        results = await self._results(request, options, single=False)
        return json_response(
            {"results": [failure(r) if isinstance(r, DemurError) else r for r in results]}
        )

    async def _results(self, request: Request, options: Options, single: bool) -> list[Result]:
        pipeline = self._pipeline(request.path_params.get("name"))
        try:
            pipeline.check(options)
            with Exchange(request, self._intake, self._body_seconds) as exchange:
                return await pipeline.predict(await read_files(exchange, single), options, single)
        except OverloadedError:
            pass
        # Clients that retry at once would otherwise spend the cores on their own refusals.
        await asyncio.sleep(_REFUSAL_SECONDS)
        raise OverloadedError

    async def list_models(self) -> Models:
        """Every model in service."""
        return {"models": [await self.describe_model(name) for name in self._pipelines]}

    async def describe_model(self, name: str) -> Model:
        """A model's labels, input, thresholds and measured quality."""
        predictor = self._pipeline(name).predictor
        return Model(name=name, hardware=predictor.hardware, **dict(predictor.manifest))

    async def liveness(self) -> Status:
        """Answers whenever a worker can."""
        return {"status": "ok"}

    async def readiness(self) -> Status:
        """Answers 200 from when every worker is warm until the service is told to stop."""
        if self.draining:
            raise UnavailableError("The service is stopping.", "draining")
        return {"status": "ready"}

    def metrics(self) -> Response:
        """Prometheus metrics, added up over all workers."""
        return Response(self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    def _pipeline(self, name: str | None) -> Pipeline:
        if name is None and len(self._pipelines) == 1:
            (name,) = self._pipelines
        if name in self._pipelines:
            return self._pipelines[name]
        cause = "Several models are in service" if name is None else f"There is no model {name!r}"
        raise NotFoundError(
            f"{cause}: use /v1/models/NAME/predict with one of {', '.join(self._pipelines)}.",
            "unknown_model",
        )

    def _routes(self) -> FastAPI:
        api = FastAPIOffline(
            title="demur",
            summary="Classifies an image, and says when not to trust the answer.",
            version=version("demur"),
            redoc_url=None,
            static_url=STATIC_FILES,
            exception_handlers=dict.fromkeys((DemurError, HTTPException, 500), error_response),
        )
        for tail, endpoint in (("/predict", self.predict), ("/predict/batch", self.predict_batch)):
            plain, named, batch = f"/v1{tail}", f"/v1/models/{{name}}{tail}", tail != "/predict"
            api.add_api_route(plain, endpoint, **openapi.prediction_route(batch=batch, named=False))
            api.add_api_route(named, endpoint, **openapi.prediction_route(batch=batch, named=True))
            self._shortcuts[plain] = plain, endpoint, {}
            for name in self._pipelines:
                self._shortcuts[named.format(name=name)] = named, endpoint, {"name": name}
        api.get("/v1/models", tags=["Models"])(self.list_models)
        api.get("/v1/models/{name}", tags=["Models"], responses=openapi.failures([404, 422]))(
            self.describe_model
        )
        api.get("/healthz", tags=["Operations"])(self.liveness)
        api.get("/readyz", tags=["Operations"], responses=openapi.failures([503]))(self.readiness)
        api.get("/metrics", tags=["Operations"], response_class=PlainTextResponse)(self.metrics)
        api.get("/", include_in_schema=False)(lambda: RedirectResponse("docs"))
        if self._keys:
            openapi.require_key(api.openapi())
        return api


@lru_cache(maxsize=256)
def _options(query: bytes) -> tuple[Options, bool]:
    """And whether the answer is wanted as an .npz file."""
    values = dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True))
    if (form := values.pop("format", "json")) not in ("json", "npz"):
        raise UnprocessableError(f"format is json or npz, not {form!r}.", "invalid_option")
    return Options.parse(values), form == "npz"
