"""Take the image files out of a request. Its first bytes tell what it is, whatever it claims."""

import asyncio
import io

from multipart import parse_options_header

from demur.errors import DemurError, TooLargeError
from demur.images.decoding import EncodedImage, format_of
from demur.server.http.body import BodyReader
from demur.server.http.json import INLINE_JSON_BYTES, check_json_size, is_json, read_data_urls
from demur.server.http.multipart import FILE_FIELD, MultipartForm

_SNIFF_BYTES = 128
"""Enough to tell what a body is: more than a line that holds a boundary."""
_IMAGE_HEADER_BYTES = 128 * 1024


async def read_uploads(body: BodyReader, single: bool) -> list[bytes]:
    """Return the images of a raw, multipart or JSON body, each as a file or a data URL.

    Args:
        body: The request's body, not yet read.
        single: Whether the request is for one answer. If so, an image with too many pixels fails
            the whole request, and is refused as soon as its header has come.

    Raises:
        DemurError: The body is empty, malformed or over a limit.
    """
    parser = _UploadParser(body, single)
    await body.read(parser.feed)
    files = parser.finish()
    if not parser.is_json:
        return files
    (document,) = files
    if len(document) <= INLINE_JSON_BYTES:
        return read_data_urls(document)
    return await asyncio.to_thread(read_data_urls, document)


class _UploadParser:
    """Holds a body's start until it shows what the body is, and then streams it to a sink."""

    def __init__(self, body: BodyReader, checks_image_header: bool) -> None:
        self.is_json = False
        self._body = body
        self._checks_image_header = checks_image_header
        self._size = 0
        self._start = b""
        self._sink: MultipartForm | io.BytesIO | None = None

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._sink is not None:
            self._sink.write(chunk)
        else:
            self._start += chunk
            if self._size >= _SNIFF_BYTES:
                self._open_sink()
        if self._size > _IMAGE_HEADER_BYTES:
            self._refuse_early()

    def finish(self) -> list[bytes]:
        """Return the files of a form, or else the whole body as one file."""
        if self._size == 0:
            raise DemurError(
                "The request's body is empty: send an image file as the body, or as the multipart "
                f"field {FILE_FIELD!r}.",
                "empty_body",
            )
        if self._sink is None:
            self._open_sink()
        if isinstance(self._sink, MultipartForm):
            self._sink.close()
        return [file.getvalue() for file in self._files()]

    def _files(self) -> list[io.BytesIO]:
        assert self._sink is not None
        if isinstance(self._sink, MultipartForm):
            return self._sink.files
        return [self._sink]

    def _open_sink(self) -> None:
        content_type = self._body.headers.get(b"content-type", b"")
        boundary = _find_boundary(self._start, content_type)
        if boundary is None:
            self.is_json = is_json(self._start)
            self._sink = io.BytesIO()
        else:
            self._sink = MultipartForm(boundary)
        self._sink.write(self._start)

    def _refuse_early(self) -> None:
        """Refuse a long body whose start is past a limit, without waiting for the rest."""
        if self.is_json:
            check_json_size(max(self._size, self._body.declared_size))
        files = self._files()
        is_complete = self._size == self._body.declared_size
        if self._checks_image_header and files and not is_complete:
            self._checks_image_header = False
            _check_pixel_count(files[0].getvalue())


def _check_pixel_count(start_of_file: bytes) -> None:
    try:
        EncodedImage(start_of_file)
    except TooLargeError:
        raise
    except DemurError:
        pass  # Any other fault may only be that the rest is missing.


def _find_boundary(start: bytes, content_type: bytes) -> str | None:
    """Return the boundary of a multipart body, or None if the body is not a form."""
    stated: str | None = None
    if content_type.lower().startswith(b"multipart/"):
        _, parameters = parse_options_header(content_type.decode("latin-1"))
        stated = parameters.get("boundary")

    if not start.startswith(b"--"):
        # A form may have a preamble, but an image is an image whatever type it is sent as.
        if stated is None or format_of(start):
            return None
        return stated

    # Clients that set the type by hand lose the boundary, or state another.
    first_line, _, _ = start[2:_SNIFF_BYTES].partition(b"\r\n")
    found = first_line.decode("latin-1")
    is_empty_form = found == f"{stated}--"
    return stated if is_empty_form else found
