"""The files in a multipart body, gathered in memory as it streams."""

import io

from multipart import MultipartError, MultipartSegment, ParserLimitReached, PushMultipartParser

from demur.errors import DemurError, TooLargeError, UnprocessableError
from demur.schema import Options

MAX_FILES = 1024
FIELD = "file"


class Form:
    def __init__(self, boundary: str) -> None:
        try:
            # Latin-1 reads any file name, and only the field's name is used.
            self._parser = PushMultipartParser(
                boundary, max_segment_count=MAX_FILES, header_charset="latin-1"
            )
        except MultipartError as error:
            raise _malformed(str(error)) from None
        self.files: list[io.BytesIO] = []
        self._field: str | None = None

    def write(self, chunk: bytes) -> None:
        if self._parser.closed:
            return
        try:
            for event in self._parser.parse(chunk):
                if isinstance(event, MultipartSegment):
                    self._begin(event)
                elif event and self._field == FIELD:
                    self.files[-1].write(event)
        except ParserLimitReached as error:
            raise too_many_files(str(error)) from None
        except MultipartError as error:
            raise _malformed(str(error)) from None

    def close(self) -> None:
        self.write(b"")  # An empty chunk asks the parser whether the form was complete.
        if not self.files:
            found = f", only {self._field!r}" if self._field else ""
            raise UnprocessableError(f"The form has no field {FIELD!r}{found}.", "missing_file")

    def _begin(self, segment: MultipartSegment) -> None:
        self._field = segment.name
        if segment.name == FIELD:
            self.files.append(io.BytesIO())
        # Other fields are passed over, unless the client surely meant them to count.
        elif segment.filename or segment.name in Options.model_fields:
            raise wrong_field(segment.name)


def wrong_field(name: str) -> DemurError:
    return UnprocessableError(
        f"The body has a field {name!r}: images go in fields named {FIELD!r}, and options in the "
        "query string.",
        "wrong_field",
    )


def too_many_files(cause: str) -> DemurError:
    return TooLargeError(
        f"{cause}: a request may hold {MAX_FILES} files or fields, so split it.", "too_many_files"
    )


def _malformed(cause: str) -> DemurError:
    return DemurError(
        f"The multipart body is malformed ({cause}). Let the HTTP client set Content-Type itself.",
        "bad_multipart",
    )
