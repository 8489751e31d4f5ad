"""Serving under a path prefix, behind a proxy or Ray Serve.

As ASGI has it, `scope["root_path"]` is the prefix, and `scope["path"]` includes it.
"""

from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def route_path(scope: Scope) -> str:
    """Return a request's path without the prefix."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def is_under(path: str, prefix: str) -> bool:
    """Return whether `path` is `prefix`, or lies below it."""
    return path == prefix or path.startswith(f"{prefix}/")


class RootPathMiddleware:
    """Puts each request under `root_path`, whether or not it arrived with that prefix.

    Some proxies strip the prefix and some keep it, and probes do not come through the proxy at all.
    """

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = route_path(scope)
        if not is_under(path, self._root_path):
            path = self._root_path + path
        await self._app({**scope, "root_path": self._root_path, "path": path}, receive, send)


class RelativeRedirectMiddleware:
    """Takes the scheme and the host out of a redirect, so that the client keeps its own.

    Behind a proxy the service knows neither, and would send an HTTPS client to plain HTTP.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_relative(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] == 307:
                headers = MutableHeaders(scope=message)
                location = urlsplit(headers["location"])
                headers["location"] = location._replace(scheme="", netloc="").geturl()
            await send(message)

        await self._app(scope, receive, send_relative)
