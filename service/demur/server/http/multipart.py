"""Request bodies that are multipart forms."""

import io

from multipart import MultipartError, MultipartSegment, ParserLimitReached, PushMultipartParser

from demur.errors import DemurError, TooLargeError, UnprocessableError
from demur.schema import Options

MAX_FILES = 1024
FILE_FIELD = "file"
IMAGE_FIELDS = (FILE_FIELD, "files", "image", "images")


class MultipartForm:
    """Gathers the files of a form in memory, as its body streams in.

    Each method raises DemurError if the form is malformed, too long, or has the wrong fields.
    """

    def __init__(self, boundary: str) -> None:
        try:
            # Latin-1 reads any file name, and only the field's name is used.
            self._parser = PushMultipartParser(
                boundary, max_segment_count=MAX_FILES, header_charset="latin-1"
            )
        except MultipartError as error:
            raise _malformed(error) from error
        self._files: list[io.BytesIO] = []
        self._plain_values: list[io.BytesIO] = []
        self._current_field: str | None = None
        self._current_sink: io.BytesIO | None = None

    @property
    def files(self) -> list[io.BytesIO]:
        """The images so far, in order.

        Beside real files, a field such as `image` with no file name is only a caption or an id.
        """
        return self._files or self._plain_values

    def write(self, chunk: bytes) -> None:
        """Parse the next chunk of the body."""
        if self._parser.closed:
            return
        try:
            for event in self._parser.parse(chunk):
                if isinstance(event, MultipartSegment):
                    self._begin_field(event)
                elif event and self._current_sink is not None:
                    self._current_sink.write(event)
        except ParserLimitReached as error:
            raise too_many_files(str(error)) from error
        except MultipartError as error:
            raise _malformed(error) from error

    def close(self) -> None:
        """Check that the form is complete and holds a file."""
        self.write(b"")  # An empty chunk tells the parser that the body has ended.
        if not self.files:
            found = f", only {self._current_field!r}" if self._current_field else ""
            raise UnprocessableError(
                f"The form has no field {FILE_FIELD!r}{found}.", "missing_file"
            )

    def _begin_field(self, segment: MultipartSegment) -> None:
        self._current_field = segment.name
        self._current_sink = None
        if segment.name in IMAGE_FIELDS:
            self._current_sink = io.BytesIO()
            if segment.filename or segment.name == FILE_FIELD:
                self._files.append(self._current_sink)
            else:
                self._plain_values.append(self._current_sink)
        # Other fields are passed over, unless the client surely meant them to count.
        elif segment.filename or segment.name in Options.model_fields:
            raise wrong_field(segment.name)


def wrong_field(name: str) -> DemurError:
    """Return the error for an option in a body, or for an image under another name."""
    return UnprocessableError(
        f"The body has a field {name!r}: images go in fields named {FILE_FIELD!r}, and options in "
        "the query string.",
        "wrong_field",
    )


def too_many_files(cause: str) -> DemurError:
    """Return the error for a request that is over `MAX_FILES`."""
    return TooLargeError(
        f"{cause}: a request may hold {MAX_FILES} files or fields, so split it.", "too_many_files"
    )


def _malformed(cause: MultipartError) -> DemurError:
    return DemurError(
        f"The multipart body is malformed ({cause}). Let the HTTP client set Content-Type itself.",
        "bad_multipart",
    )
