"""The ASGI application: the models in service, the routes, and the middleware around them."""

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from demur.errors import DemurError
from demur.server.http import openapi
from demur.server.http.intake import Intake
from demur.server.http.keys import ApiKeyMiddleware
from demur.server.http.middleware import AccessLogMiddleware, ExpectMiddleware, RequestIdMiddleware
from demur.server.http.prefix import RelativeRedirectMiddleware, RootPathMiddleware, is_under
from demur.server.http.probes import Probes
from demur.server.http.router import UploadRouter
from demur.server.http.routes import create_api, upload_routes
from demur.server.http.v1 import V1Endpoints
from demur.server.http.v2 import V2Endpoints
from demur.server.inference.loading import BundleLoader, Peers
from demur.server.inference.repository import ModelRepository
from demur.server.inference.resources import Resources
from demur.server.metrics import Metrics
from demur.server.settings import Settings
from demur.system.spelling import option

_HEADERS_FOR_SCRIPTS = ("X-Request-ID", "Retry-After", "Inference-Header-Content-Length")


class Application:
    """One worker's service. Creating it loads the models, and starts to watch their folders.

    Args:
        settings: The service's settings.
        threads: How many cores this worker may use.
        metrics: The metrics that the workers share, if there is a supervisor.
        peers: The link to the other workers, if there is a supervisor.

    Raises:
        DemurError: A bundle cannot be served, the review folder cannot be written, or the root
            path is one of the service's own.
    """

    def __init__(
        self,
        settings: Settings,
        threads: int,
        metrics: Metrics | None = None,
        peers: Peers | None = None,
    ) -> None:
        metrics = metrics or Metrics()
        resources = Resources(settings, threads, metrics)
        intake = Intake(resources.body_bytes, settings.body_seconds)
        self.repository = ModelRepository(resources)
        loader = BundleLoader(self.repository, resources, peers)
        self.device_health = resources.device_health
        self.probes = Probes(metrics, self.device_health)
        metrics.workers.set(1)

        v1 = V1Endpoints(self.repository, intake, resources.decoders)
        v2 = V2Endpoints(self.repository, intake)
        self._api = create_api(v1, v2, self.probes)
        if settings.root_path:
            _check_root_path(settings.root_path, self._api)
        uploads = upload_routes(v1, v2)
        metrics.expect_requests(uploads)

        router = UploadRouter(
            uploads, RelativeRedirectMiddleware(self._api), resources.refusal_brake
        )
        router.set_models(self.repository.models)
        loader.watch(on_change=router.set_models)

        # A request passes through these from the last to the first.
        app: ASGIApp = router
        if settings.api_keys:
            openapi.require_key(self._api.openapi())
            app = ApiKeyMiddleware(app, settings.api_keys)
        if settings.cors_origin:
            # A preflight never has a key, and a page must be able to read the lack of one.
            app = CORSMiddleware(
                app,
                allow_origins=settings.cors_origin,
                allow_methods=("GET", "POST"),
                allow_headers=("*",),
                expose_headers=_HEADERS_FOR_SCRIPTS,
            )
        writes_log = settings.log_format == "json"
        app = AccessLogMiddleware(app, router.route_of, metrics, writes_log)
        app = RequestIdMiddleware(app)
        if settings.root_path:
            app = RootPathMiddleware(app, settings.root_path)
        self._http_app = ExpectMiddleware(app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._http_app(scope, receive, send)
        else:
            await self._api(scope, receive, send)


def _check_root_path(root_path: str, api: FastAPI) -> None:
    """Refuse a prefix such as /v1, with which nobody could tell whether a proxy had stripped it."""
    for route in api.routes:
        if isinstance(route, Route | Mount) and is_under(route.path, root_path):
            raise DemurError(
                f"{option('root_path', root_path)} clashes with the route {route.path}: choose "
                "another prefix."
            )
