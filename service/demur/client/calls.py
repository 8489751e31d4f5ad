"""What the two clients send, and what they make of the replies. None of it touches the network."""

import io
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from typing import Any
from urllib.parse import quote

import httpx
import numpy as np

from demur.errors import DemurError, TooLargeError, UnavailableError
from demur.images.decoding import damaged
from demur.images.preprocessing import (
    Frames,
    ImageLike,
    check_several,
    frames_of,
    read_file,
    stored,
)
from demur.schema import MAX_BODY_BYTES

_FILES_A_REQUEST, _BYTES_A_REQUEST = 64, 2**22
_FORM_BYTES = 2**14
_TIMEOUT = httpx.Timeout(300, connect=10)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TRY_AGAIN = (429, 503)


@dataclass
class Call:
    arguments: dict[str, Any]
    patience: float

    def pause(self, response: httpx.Response) -> float:
        """The seconds to wait before another try; 0 if this response is the last."""
        asked = response.headers.get("retry-after", "")
        # A little more than was asked, so that refused clients do not all return together.
        seconds = max(0.1, int(asked) if asked.isdecimal() else 1) * random.uniform(1, 1.25)
        self.patience -= seconds
        return seconds if response.status_code in _TRY_AGAIN and self.patience >= 0 else 0

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            message = f"Cannot reach {self.arguments['url']}: {error}"
            raise UnavailableError(message, "unreachable") from None


class Service:
    def __init__(self, url: str, model: str | None, api_key: str | None, patience: float) -> None:
        """`url` is the service's, or one model's on it."""
        base = url.rstrip("/").removesuffix("/batch").removesuffix("/predict").removesuffix("/v1")
        if model is not None or "/v1/models/" not in base:
            base = base.partition("/v1/models/")[0]
            base += "/v1" if model is None else f"/v1/models/{quote(model, safe='')}"
        self._route, self._patience = f"{base}/predict", patience
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):  # httpx would repeat it in its error.
            raise DemurError("An API key holds only visible ASCII characters.")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.settings: dict[str, Any] = {"headers": headers, "timeout": _TIMEOUT}

    def call(self, tail: str, files: list[bytes], options: dict[str, Any]) -> Call:
        given = {name: value for name, value in options.items() if value is not None}
        form = [("file", file) for file in files]
        return Call({"url": self._route + tail, "params": given, "files": form}, self._patience)

    def fusion(
        self, views: Sequence[ImageLike], also: Sequence[str], options: dict[str, Any]
    ) -> Call:
        check_several(views)
        names = [also] if isinstance(also, str) else list(also)
        return self.call("/fused", uploads_of(list(views)), options | {"also": names})


@dataclass
class Batch:
    files: list[bytes] = field(default_factory=list)
    faults: list[DemurError | None] = field(default_factory=list)
    """For each image; None where it is among the files."""

    def results(self, reply: Any) -> Iterator[Any]:
        results = reply["results"] if self.files else []
        if len(results) != self.faults.count(None):
            raise DemurError(
                "That model takes another number of frames for each answer.", "wrong_frames"
            )
        answered = map(_answer, results)
        return (fault or next(answered) for fault in self.faults)


def batches(images: Iterable[Frames]) -> Iterator[Batch]:
    check_several(images)
    batch = Batch()
    for image in images:
        try:
            files = uploads_of(image)
        except DemurError as error:
            batch.faults.append(error.detached())
            continue
        size = sum(map(len, batch.files + files))
        # The service knows only files, so each answer in a request must take as many.
        uneven = len(batch.files) != len(files) * batch.faults.count(None)
        full = len(batch.files) >= _FILES_A_REQUEST or size > _BYTES_A_REQUEST
        if batch.files and (full or uneven):
            yield batch
            batch = Batch()
        batch.files += files
        batch.faults.append(None)
    yield batch


def uploads_of(image: Frames) -> list[bytes]:
    files = [_as_file(frame) for frame in frames_of(image)]
    if not files:
        raise DemurError("No image was given.", "empty_body")
    if sum(map(len, files)) > MAX_BODY_BYTES - _FORM_BYTES:
        raise TooLargeError(f"It is over {MAX_BODY_BYTES // 2**20} MiB.", "body_too_large")
    return files


def result_of(response: httpx.Response) -> Any:
    try:
        reply = response.json()
    except ValueError:
        reply = None
    match reply:
        case {"error": message, "code": code}:
            error = DemurError(message, code)
            error.status = response.status_code
            raise error
        case {"results": _} | {"outlier": _}:
            return _answer(reply)
    message = (
        f"{response.url} answered {response.status_code}, and not as demur does: check the URL."
    )
    raise UnavailableError(message, "unreachable")


def _answer(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        return DemurError(reply["error"], reply["code"])
    if "mean" in reply:  # Regression gives arrays, as it does in process.
        ends = [(reply["interval"], end) for end in ("lower", "upper")]
        for part, name in [
            (reply, "mean"),
            *ends,
            *((reply["variance"], n) for n in reply["variance"]),
        ]:
            part[name] = np.array(part[name], np.float32)
    return reply


def _as_file(source: ImageLike) -> bytes:
    """Losslessly, and with all that decides how the picture looks."""
    if isinstance(source, bytes):
        return source
    if isinstance(source, str | PathLike):
        return read_file(source)
    try:
        image, file = stored(source), io.BytesIO()
        metadata = {
            name: image.info[name] for name in ("exif", "icc_profile") if image.info.get(name)
        }
        image.save(
            file, "PNG" if image.mode in _PNG_MODES else "TIFF", compress_level=1, **metadata
        )
    except (OSError, ValueError) as error:
        raise damaged(error) from None
    return file.getvalue()
