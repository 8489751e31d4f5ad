"""Ask a running service for predictions."""

import time
from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any

import httpx

from demur.errors import DemurError, UnavailableError
from demur.images.preprocessing import read_file
from demur.schema import Answer

_FILES_PER_REQUEST, _BYTES_PER_REQUEST = 16, 2**24
_ATTEMPTS = 60
_TIMEOUT_SECONDS = 120


def predict_remotely(
    url: str, paths: Iterable[str | PathLike[str]], api_key: str | None = None, **options: Any
) -> Iterator[Answer | DemurError]:
    """A result for each file, in order. `url` is the service's, or one model's on it."""
    base = url.rstrip("/").removesuffix("/batch").removesuffix("/predict")
    route = f"{base}/predict/batch" if "/v1" in base else f"{base}/v1/predict/batch"
    uploads = map(_upload, paths)
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    with httpx.Client(params=options, headers=headers, timeout=_TIMEOUT_SECONDS) as http:
        for batch in _batches(uploads):
            files = [upload for upload in batch if isinstance(upload, bytes)]
            results = iter(_post(http, route, files) if files else ())
            for upload in batch:
                yield upload if isinstance(upload, DemurError) else next(results)


def _batches(uploads: Iterable[bytes | DemurError]) -> Iterator[list[bytes | DemurError]]:
    batch: list[bytes | DemurError] = []
    size = 0
    for upload in uploads:
        length = len(upload) if isinstance(upload, bytes) else 0
        if batch and (len(batch) == _FILES_PER_REQUEST or size + length > _BYTES_PER_REQUEST):
            yield batch
            batch, size = [], 0
        batch.append(upload)
        size += length
    yield batch


def _upload(path: str | PathLike[str]) -> bytes | DemurError:
    try:
        return read_file(path)
    except DemurError as error:
        return error


def _post(http: httpx.Client, route: str, files: list[bytes]) -> list[Answer | DemurError]:
    try:
        for _ in range(_ATTEMPTS):
            response = http.post(route, files=[("file", file) for file in files])
            if response.status_code != 503:
                break
            time.sleep(float(response.headers.get("retry-after", 1)))
        reply = response.json()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UnavailableError(f"Cannot reach {route}: {error}", "unreachable") from None
    except ValueError:
        reply = None
    match reply:
        case {"results": results} if len(results) != len(files):
            raise DemurError("That model takes pairs of frames: give --bundle, or post the pairs.")
        case {"results": results}:
            return [DemurError(r["error"], r["code"]) if "error" in r else r for r in results]
        case {"error": message, "code": code}:
            raise DemurError(message, code)
    raise UnavailableError(f"{route} did not answer as demur does: check the URL.", "unreachable")
