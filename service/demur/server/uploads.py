"""Take the image files out of a request, in memory and within the stated limits."""

from multipart import (
    MultipartError,
    MultipartSegment,
    ParserLimitReached,
    PushMultipartParser,
    parse_options_header,
)
from starlette.requests import ClientDisconnect, Request

from demur.errors import DemurError, TooLargeError, UnprocessableError
from demur.schema import Options

MAX_BODY_BYTES = 256 * 2**20
MAX_FILES = 1024
FIELD = "file"


async def read_files(request: Request) -> list[bytes]:
    """The multipart fields named `file`. Any other body is one file, whatever type it claims."""
    headers = dict(request.scope["headers"])
    if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large()
    content_type = headers.get(b"content-type", b"")
    form = _Form(content_type) if content_type[:10].lower() == b"multipart/" else None
    chunks: list[bytes] = []
    take = form.feed if form else chunks.append
    size, more = 0, True
    while more:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk, more = message.get("body", b""), message.get("more_body", False)
        size += len(chunk)
        if size > MAX_BODY_BYTES:
            raise _too_large()
        if chunk:
            take(chunk)
    if not size:
        raise DemurError(
            f"The request's body is empty: send an image file as the body, or as the multipart "
            f"field {FIELD!r}.",
            "empty_body",
        )
    return form.files() if form else [b"".join(chunks)]


class _Form:
    def __init__(self, content_type: bytes) -> None:
        _, parameters = parse_options_header(content_type.decode("latin-1"))
        try:
            # Latin-1 reads any file name, and only the field's name is used.
            self._parser = PushMultipartParser(
                parameters.get("boundary", ""),
                max_segment_count=MAX_FILES,
                header_charset="latin-1",
            )
        except MultipartError as error:
            raise _malformed(str(error)) from None
        self._files: list[list[bytes]] = []
        self._field: str | None = None

    def feed(self, chunk: bytes) -> None:
        if self._parser.closed:
            return
        try:
            for event in self._parser.parse(chunk):
                if isinstance(event, MultipartSegment):
                    self._begin(event)
                elif event and self._field == FIELD:
                    self._files[-1].append(bytes(event))
        except ParserLimitReached as error:
            raise TooLargeError(
                f"{error}: a form may hold {MAX_FILES} fields, so split the request.",
                "too_many_files",
            ) from None
        except MultipartError as error:
            raise _malformed(str(error)) from None

    def files(self) -> list[bytes]:
        self.feed(b"")  # An empty chunk asks the parser whether the form was complete.
        if not self._files:
            found = f", only {self._field!r}" if self._field else ""
            raise UnprocessableError(f"The form has no field {FIELD!r}{found}.", "missing_file")
        return [b"".join(chunks) for chunks in self._files]

    def _begin(self, segment: MultipartSegment) -> None:
        self._field = segment.name
        if segment.name == FIELD:
            self._files.append([])
        # Other fields are passed over, unless the client surely meant them to count.
        elif segment.filename or segment.name in Options.model_fields:
            raise UnprocessableError(
                f"The form has a field {segment.name!r}: images go in fields named {FIELD!r}, "
                "and options in the query string.",
                "wrong_field",
            )


def _too_large() -> TooLargeError:
    return TooLargeError(
        f"The request's body is over {MAX_BODY_BYTES // 2**20} MiB: send less at once.",
        "body_too_large",
    )


def _malformed(cause: str) -> DemurError:
    return DemurError(
        f"The multipart body is malformed ({cause}). Let the HTTP client set Content-Type itself.",
        "bad_multipart",
    )
