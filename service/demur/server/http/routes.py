"""The table of routes."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse
from starlette.staticfiles import StaticFiles

from demur import __version__
from demur.bundle.locations import artifacts_folder
from demur.errors import DemurError
from demur.server.http import openapi
from demur.server.http.keys import DOCS_ASSETS_PATH
from demur.server.http.probes import Probes
from demur.server.http.responses import error_response
from demur.server.http.router import Endpoint
from demur.server.http.v1 import V1Endpoints
from demur.server.http.v2 import V2Endpoints

_PAGE_FOLDER = Path(__file__).parents[1] / "static"
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:"}
_V1_MODEL = "/v1/models/{name}"
_V2_MODEL = "/v2/models/{name}"


def upload_routes(v1: V1Endpoints, v2: V2Endpoints) -> dict[str, Endpoint]:
    """Return the endpoints that read their own requests, and so need nothing of FastAPI's."""
    routes = _prediction_routes(v1)
    routes[f"{_V1_MODEL}/input"] = v1.model_input
    routes[f"{_V2_MODEL}/infer"] = v2.infer
    return routes


def create_api(v1: V1Endpoints, v2: V2Endpoints, probes: Probes) -> FastAPI:
    """Return the FastAPI app, which has every route and describes them at /docs."""
    api = FastAPIOffline(
        title="demur",
        summary="Classifies an image, and says when not to trust the answer.",
        version=__version__,
        redoc_url=None,
        static_url=DOCS_ASSETS_PATH,
        exception_handlers={
            DemurError: error_response,
            HTTPException: error_response,
            500: error_response,
        },
    )
    _add_v1_routes(api, v1)
    _add_operations_routes(api, probes)
    _add_v2_routes(api, v2, probes)
    _add_page(api)
    return api


def _prediction_routes(v1: V1Endpoints) -> dict[str, Endpoint]:
    routes: dict[str, Endpoint] = {}
    for prefix in ("/v1", _V1_MODEL):
        routes[f"{prefix}/predict"] = v1.predict
        routes[f"{prefix}/predict/batch"] = v1.predict_batch
        routes[f"{prefix}/predict/fused"] = v1.predict_fused
    return routes


def _add_v1_routes(api: FastAPI, v1: V1Endpoints) -> None:
    for path, endpoint in _prediction_routes(v1).items():
        api.add_api_route(path, endpoint, **openapi.prediction_route(path))

    missing = openapi.failures([404, 422])
    api.add_api_route("/v1/models", v1.list_models, tags=["Models"])
    api.add_api_route(_V1_MODEL, v1.describe_model, tags=["Models"], responses=missing)
    api.add_api_route(
        f"{_V1_MODEL}/report",
        v1.model_report,
        tags=["Models"],
        responses=missing,
        response_class=HTMLResponse,
    )
    input_path = f"{_V1_MODEL}/input"
    api.add_api_route(input_path, v1.model_input, **openapi.input_route(input_path))


def _add_operations_routes(api: FastAPI, probes: Probes) -> None:
    stopping = openapi.failures([503])
    api.add_api_route("/healthz", probes.liveness, tags=["Operations"])
    api.add_api_route("/readyz", probes.readiness, tags=["Operations"], responses=stopping)
    api.add_api_route(
        "/metrics", probes.metrics, tags=["Operations"], response_class=PlainTextResponse
    )


def _add_v2_routes(api: FastAPI, v2: V2Endpoints, probes: Probes) -> None:
    stopping = openapi.failures([503])
    api.add_api_route("/v2", v2.server_metadata, tags=[openapi.V2_TAG])
    api.add_api_route("/v2/health/live", probes.live, tags=[openapi.V2_TAG])
    api.add_api_route("/v2/health/ready", probes.ready, tags=[openapi.V2_TAG], responses=stopping)
    for model in (_V2_MODEL, _V2_MODEL + "/versions/{version}"):
        api.add_api_route(model, v2.model_metadata, **openapi.v2_model_route(model))
        api.add_api_route(f"{model}/ready", v2.model_ready, **openapi.v2_model_route(model))
        api.add_api_route(f"{model}/infer", v2.infer, **openapi.v2_infer_route(model))


def _add_page(api: FastAPI) -> None:
    api.add_api_route("/", _page, include_in_schema=False)
    api.mount("/page", StaticFiles(directory=_PAGE_FOLDER))
    api.mount("/samples", StaticFiles(directory=artifacts_folder() / "samples"))


def _page() -> Response:
    return FileResponse(_PAGE_FOLDER / "index.html", headers=_PAGE_HEADERS)
