"""The requests that the two clients make. Nothing here touches the network."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import httpx

from demur.errors import DemurError, UnavailableError

_RETRY_STATUSES = (429, 503)
_DEFAULT_RETRY_SECONDS = 1
_MIN_RETRY_SECONDS = 0.1
_MODELS_PATH = "/v1/models/"


@dataclass
class Call:
    """One request, which may be sent several times."""

    url: str
    query: dict[str, Any]
    form: list[tuple[str, bytes]]
    patience: float
    """The seconds that may still be spent waiting to try again."""

    def retry_delay(self, response: httpx.Response) -> float | None:
        """Return the seconds to wait before another try, or None if this response is the last."""
        if response.status_code not in _RETRY_STATUSES:
            return None
        header = response.headers.get("retry-after", "")
        asked = int(header) if header.isdecimal() else _DEFAULT_RETRY_SECONDS
        # A little more than was asked, so that refused clients do not all return together.
        seconds = max(_MIN_RETRY_SECONDS, asked) * random.uniform(1, 1.25)
        if seconds > self.patience:
            return None
        self.patience -= seconds
        return seconds

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Turn httpx's errors inside this block into UnavailableError."""
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UnavailableError(f"Cannot reach {self.url}: {error}", "unreachable") from error


class Service:
    """The routes of one model, and the headers that they need. The arguments are `Client`'s."""

    def __init__(self, url: str, model: str | None, api_key: str | None, patience: float) -> None:
        self.headers = _key_headers(api_key)
        self._model_url = _model_url(url, model)
        self._patience = patience

    def predict(self, files: list[bytes], options: Mapping[str, object]) -> Call:
        """Return the request for one answer."""
        return self._call("/predict", files, options)

    def predict_batch(self, files: list[bytes], options: Mapping[str, object]) -> Call:
        """Return the request for an answer to each image."""
        return self._call("/predict/batch", files, options)

    def fuse(self, files: list[bytes], also: Sequence[str], options: Mapping[str, object]) -> Call:
        """Return the request that fuses views, with the models that `also` names."""
        names = [also] if isinstance(also, str) else list(also)
        return self._call("/predict/fused", files, {**options, "also": names})

    def _call(self, route: str, files: list[bytes], options: Mapping[str, object]) -> Call:
        query = {name: value for name, value in options.items() if value is not None}
        form = [("file", file) for file in files]
        return Call(self._model_url + route, query, form, self._patience)


def _model_url(url: str, model: str | None) -> str:
    """Return what precedes `/predict`. People paste the URLs of routes, so those are accepted."""
    base = url.rstrip("/")
    for suffix in ("/batch", "/predict", "/v1"):
        base = base.removesuffix(suffix)
    if model is not None:
        root, _, _ = base.partition(_MODELS_PATH)
        return root + _MODELS_PATH + quote(model, safe="")
    if _MODELS_PATH in base:
        return base
    return f"{base}/v1"


def _key_headers(api_key: str | None) -> dict[str, str]:
    key = (api_key or "").strip()
    if not key:
        return {}
    # httpx would refuse it too, but would repeat the key in its error.
    if not (key.isascii() and key.isprintable()):
        raise DemurError("An API key holds only visible ASCII characters.")
    return {"Authorization": f"Bearer {key}"}
