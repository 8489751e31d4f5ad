"""The ASGI middleware that requires an API key."""

from collections.abc import Iterable
from hashlib import sha256
from hmac import compare_digest

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from demur.errors import UnauthorisedError
from demur.server.http.prefix import route_path
from demur.server.http.probes import PROBE_PATHS
from demur.server.http.responses import error_response

DOCS_ASSETS_PATH = "/static-offline-docs"
# What an orchestrator or a browser must fetch without a key. None of it tells of the models.
OPEN_PATHS = frozenset({*PROBE_PATHS, "/", "/docs", "/openapi.json"})
_OPEN_FOLDERS = (f"{DOCS_ASSETS_PATH}/", "/page/", "/samples/")


class ApiKeyMiddleware:
    """Answers 401 to an HTTP request that has none of `keys`, unless its path is open to all."""

    def __init__(self, app: ASGIApp, keys: Iterable[str]) -> None:
        self._app = app
        # Digests have one length, so a comparison's time does not give away a key's.
        self._digests = [sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = _offered_keys(scope)
        if _is_open(route_path(scope)) or self._accepts_any(offered):
            await self._app(scope, receive, send)
            return

        fault = "wrong" if offered else "missing"
        error = UnauthorisedError(
            f"The API key is {fault}: send it as `Authorization: Bearer KEY` or `X-API-Key: KEY`.",
            "unauthorized",
        )
        response = error_response(Request(scope), error)
        await response(scope, receive, send)

    def _accepts_any(self, offered: list[bytes]) -> bool:
        # There is no early return, so the time taken does not tell which key matched.
        accepted = False
        for key in offered:
            digest = sha256(key).digest()
            for known in self._digests:
                accepted |= compare_digest(digest, known)
        return accepted


def _is_open(path: str) -> bool:
    # A path with a slash too many or too few is only redirected.
    usual_path = path.removesuffix("/") or "/"
    return usual_path in OPEN_PATHS or path.startswith(_OPEN_FOLDERS)


def _offered_keys(scope: Scope) -> list[bytes]:
    headers = dict(scope["headers"])
    keys = [headers.get(b"x-api-key", b"")]
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        keys.append(token.strip())
    return [key for key in keys if key]
