"""The table of routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse
from starlette.staticfiles import StaticFiles

from demur import __version__
from demur.bundle.store import artifacts_folder
from demur.errors import DemurError
from demur.server.http import openapi
from demur.server.http.keys import STATIC_FILES
from demur.server.http.probes import Probes
from demur.server.http.responses import error_response
from demur.server.http.v1 import V1
from demur.server.http.v2 import V2

_PAGE = Path(__file__).parents[1] / "static"
_PAGE_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:"}
_MODEL = "/v1/models/{name}"
_INPUT = f"{_MODEL}/input"

Endpoint = Callable[[Request], Awaitable[Response]]


def upload_routes(v1: V1, v2: V2) -> dict[str, Endpoint]:
    """Those that read their own requests, and so need nothing of FastAPI's."""
    return _prediction_routes(v1) | {_INPUT: v1.model_input, "/v2/models/{name}/infer": v2.infer}


def all_routes(v1: V1, v2: V2, probes: Probes) -> FastAPI:
    api = FastAPIOffline(
        title="demur",
        summary="Classifies an image, and says when not to trust the answer.",
        version=__version__,
        redoc_url=None,
        static_url=STATIC_FILES,
        exception_handlers=dict.fromkeys((DemurError, HTTPException, 500), error_response),
    )
    missing, stopping = openapi.failures([404, 422]), openapi.failures([503])
    for route, endpoint in _prediction_routes(v1).items():
        api.add_api_route(route, endpoint, **openapi.prediction_route(route))

    api.get("/v1/models", tags=["Models"])(v1.list_models)
    about_a_model = partial(api.get, tags=["Models"], responses=missing)
    about_a_model(_MODEL)(v1.describe_model)
    about_a_model(f"{_MODEL}/report", response_class=HTMLResponse)(v1.model_report)
    api.add_api_route(_INPUT, v1.model_input, **openapi.input_route(_INPUT))

    api.get("/healthz", tags=["Operations"])(probes.liveness)
    api.get("/readyz", tags=["Operations"], responses=stopping)(probes.readiness)
    api.get("/metrics", tags=["Operations"], response_class=PlainTextResponse)(probes.metrics)

    api.get("/v2", tags=[openapi.V2])(v2.server_metadata)
    api.get("/v2/health/live", tags=[openapi.V2])(probes.live)
    api.get("/v2/health/ready", tags=[openapi.V2], responses=stopping)(probes.ready)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        for path, get in {model: v2.model_metadata, f"{model}/ready": v2.model_ready}.items():
            api.add_api_route(path, get, **openapi.protocol_route(path))
        api.add_api_route(path := f"{model}/infer", v2.infer, **openapi.protocol_route(path))

    api.get("/", include_in_schema=False)(_page)
    api.mount("/page", StaticFiles(directory=_PAGE))
    api.mount("/samples", StaticFiles(directory=artifacts_folder() / "samples"))
    return api


def _prediction_routes(v1: V1) -> dict[str, Endpoint]:
    kinds = {"": v1.predict, "/batch": v1.predict_batch, "/fused": v1.predict_fused}
    return {f"{model}/predict{kind}": kinds[kind] for model in ("/v1", _MODEL) for kind in kinds}


def _page() -> Response:
    return FileResponse(_PAGE / "index.html", headers=_PAGE_POLICY)
