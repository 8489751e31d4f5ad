"""The router that takes uploads straight to their endpoints.

FastAPI's middleware and routing cost as much as a small network does, so predictions bypass them.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from demur.errors import DemurError, OverloadedError
from demur.server.http.prefix import route_path
from demur.server.http.responses import error_response
from demur.server.inference.refusals import RefusalBrake

Endpoint = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class _Match:
    route: str
    endpoint: Endpoint
    path_params: dict[str, str]


class UploadRouter:
    """Looks a POST's path up in a table, and leaves every other request to `fallback`.

    Args:
        routes: The endpoints by path template, whose only parameter may be a model's `{name}`.
        fallback: The app that has every route, and so also answers for unknown models.
        brake: What holds back the refusals of an overloaded service.
    """

    def __init__(
        self, routes: Mapping[str, Endpoint], fallback: ASGIApp, brake: RefusalBrake
    ) -> None:
        self._routes = routes
        self._fallback = fallback
        self._brake = brake
        self._matches: dict[str, _Match] = {}

    def set_models(self, names: Iterable[str]) -> None:
        """Fill the table with the paths of these models. Any thread may call this."""
        matches = {}
        for name in names:
            for route, endpoint in self._routes.items():
                path_params = {"name": name} if "{name}" in route else {}
                matches[route.format(name=name)] = _Match(route, endpoint, path_params)
        self._matches = matches

    def route_of(self, scope: Scope) -> str:
        """Return the path template of a request that is being answered, or "other"."""
        match = self._match(scope)
        if match is not None:
            return match.route
        if "route" in scope:  # FastAPI leaves it there.
            return str(scope["route"].path)
        return "other"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = self._match(scope)
        if match is None:
            await self._fallback(scope, receive, send)
            return

        scope["path_params"] = match.path_params
        request = Request(scope, receive)
        is_overloaded = False
        try:
            response = await match.endpoint(request)
        except Exception as error:
            response = error_response(request, error)
            is_overloaded = isinstance(error, OverloadedError)
            if isinstance(error, DemurError):
                error.detached()  # Or a reference cycle would keep the upload in memory.
        if is_overloaded:
            await self._brake.hold()
        await response(scope, receive, send)

    def _match(self, scope: Scope) -> _Match | None:
        if scope["method"] != "POST":
            return None
        return self._matches.get(route_path(scope))
