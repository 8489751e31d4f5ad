"""Optional API keys."""

from collections.abc import Iterable
from hashlib import sha256
from hmac import compare_digest

from starlette.types import Scope

from demur.errors import UnauthorisedError

STATIC_FILES = "/static-offline-docs"
PROBES = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready")
# What an orchestrator or a browser must fetch without a key. None of it tells of the models.
OPEN_PATHS = frozenset({*PROBES, "/", "/docs", "/openapi.json"})
_OPEN_FOLDERS = (f"{STATIC_FILES}/", "/page/", "/samples/")


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        # Digests have one length, so a comparison's time does not give away a key's.
        self._digests = [sha256(key.encode()).digest() for key in keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def check(self, scope: Scope) -> None:
        path = scope["path"]
        if not self._digests or path in OPEN_PATHS or path.startswith(_OPEN_FOLDERS):
            return
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        offered = [sha256(key).digest() for key in (bearer, headers.get(b"x-api-key")) if key]
        if not sum(compare_digest(key, known) for key in offered for known in self._digests):
            raise UnauthorisedError(
                f"The API key is {'wrong' if offered else 'missing'}: send it as "
                "`Authorization: Bearer KEY` or `X-API-Key: KEY`.",
                "unauthorized",
            )
