"""Take the image files out of a request. Its first bytes tell what it is, whatever it claims."""

import asyncio
import io

from multipart import parse_options_header

from demur.errors import DemurError, TooLargeError
from demur.images.decoding import Encoded, format_of
from demur.server.http.body import BodyReader, body_too_large
from demur.server.http.json import INLINE_JSON_BYTES, MAX_JSON_BYTES, data_urls, is_json
from demur.server.http.multipart import FIELD, Form

_TELLING_BYTES = 128  # More than a line that holds a boundary.
_HEADER_BYTES = 128 * 1024


async def read_files(exchange: BodyReader, single: bool) -> list[bytes]:
    upload = _Upload(exchange, single)
    await exchange.read(upload.feed)
    files = upload.finish()
    if upload.is_json:
        inline = len(files[0]) <= INLINE_JSON_BYTES
        files = data_urls(files[0]) if inline else await asyncio.to_thread(data_urls, files[0])
    return files


class _Upload:
    def __init__(self, exchange: BodyReader, single: bool) -> None:
        self.is_json = False
        self._exchange = exchange
        self._header_unread = single
        self._size = 0
        self._start = b""
        self._sink: Form | io.BytesIO | None = None

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._sink is not None:
            self._sink.write(chunk)
        else:
            self._start += chunk
            if self._size >= _TELLING_BYTES:
                self._choose_sink()
        if self._size > _HEADER_BYTES:
            self._refuse_early()

    def finish(self) -> list[bytes]:
        if not self._size:
            raise DemurError(
                f"The request's body is empty: send an image file as the body, or as the multipart "
                f"field {FIELD!r}.",
                "empty_body",
            )
        if self._sink is None:
            self._choose_sink()
        if isinstance(self._sink, Form):
            self._sink.close()
        return [file.getvalue() for file in self._files]

    @property
    def _files(self) -> list[io.BytesIO]:
        assert self._sink is not None
        return self._sink.files if isinstance(self._sink, Form) else [self._sink]

    def _choose_sink(self) -> None:
        boundary = _boundary(self._start, self._exchange.headers.get(b"content-type", b""))
        self.is_json = boundary is None and is_json(self._start)
        self._sink = io.BytesIO() if boundary is None else Form(boundary)
        self._sink.write(self._start)

    def _refuse_early(self) -> None:
        """Do not wait for the rest of a long body whose start is past a limit."""
        if self.is_json and max(self._size, self._exchange.declared) > MAX_JSON_BYTES:
            raise body_too_large("The JSON", MAX_JSON_BYTES)
        if self._header_unread and self._files and self._size != self._exchange.declared:
            self._header_unread = False
            try:
                Encoded(self._files[0].getvalue())
            except DemurError as error:  # Any other fault may only be that the rest is missing.
                if isinstance(error, TooLargeError):
                    raise


def _boundary(start: bytes, content_type: bytes) -> str | None:
    """None if the body is not a form."""
    stated: str | None = None
    if content_type[:10].lower() == b"multipart/":
        stated = parse_options_header(content_type.decode("latin-1"))[1].get("boundary")
    if not start.startswith(b"--"):
        return None if stated is None or format_of(start) else stated
    # Clients that set the type by hand lose the boundary, or state another.
    line = start[2:_TELLING_BYTES].partition(b"\r\n")[0].decode("latin-1")
    return stated if line == f"{stated}--" else line
