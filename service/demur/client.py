"""Ask a running service for predictions."""

from collections.abc import Iterable, Iterator
from itertools import islice
from os import PathLike
from typing import Any

import httpx

from demur.errors import DemurError, UnavailableError
from demur.images.preprocessing import read_file
from demur.schema import Prediction

_FILES_PER_REQUEST = 16
_TIMEOUT_SECONDS = 120


def predict_remotely(
    url: str, paths: Iterable[str | PathLike[str]], api_key: str | None = None, **options: Any
) -> Iterator[Prediction | DemurError]:
    """A result for each file, in order. `url` is the service's, or one model's on it."""
    base = url.rstrip("/").removesuffix("/batch").removesuffix("/predict")
    route = f"{base}/predict/batch" if "/v1" in base else f"{base}/v1/predict/batch"
    uploads = map(_upload, paths)
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    with httpx.Client(params=options, headers=headers, timeout=_TIMEOUT_SECONDS) as http:
        while batch := list(islice(uploads, _FILES_PER_REQUEST)):
            files = [upload for upload in batch if isinstance(upload, bytes)]
            results = iter(_post(http, route, files) if files else ())
            for upload in batch:
                yield upload if isinstance(upload, DemurError) else next(results)


def _upload(path: str | PathLike[str]) -> bytes | DemurError:
    try:
        return read_file(path)
    except DemurError as error:
        return error


def _post(http: httpx.Client, route: str, files: list[bytes]) -> list[Prediction | DemurError]:
    try:
        reply = http.post(route, files=[("file", file) for file in files]).json()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UnavailableError(f"Cannot reach {route}: {error}", "unreachable") from None
    except ValueError:
        reply = None
    match reply:
        case {"results": results}:
            return [DemurError(r["error"], r["code"]) if "error" in r else r for r in results]
        case {"error": message, "code": code}:
            raise DemurError(message, code)
    raise UnavailableError(f"{route} did not answer as demur does: check the URL.", "unreachable")
