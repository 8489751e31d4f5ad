"""Request bodies in JSON, which hold their images as base64 or as data URLs."""

import codecs
import json
from typing import Any

from demur.errors import DemurError, UnprocessableError
from demur.images.data_urls import as_data_url
from demur.schema import Options
from demur.server.http.body import body_too_large
from demur.server.http.multipart import IMAGE_FIELDS, MAX_FILES, too_many_files, wrong_field

INLINE_JSON_BYTES = 256 * 1024
"""Longer JSON is parsed off the event loop."""
_MAX_JSON_BYTES = 64 * 2**20
_MAX_VALUES = 4 * MAX_FILES


def is_json(start: bytes) -> bool:
    """Return whether a body that starts with these bytes is a JSON object or array."""
    text = start[:64].removeprefix(codecs.BOM_UTF8).lstrip()
    return text.startswith((b"{", b"["))


def check_json_size(size: int) -> None:
    """Raise TooLargeError if JSON of this many bytes is over the limit."""
    if size > _MAX_JSON_BYTES:
        raise body_too_large("The JSON", _MAX_JSON_BYTES)


def parse_json(text: bytes) -> Any:
    """Parse a client's JSON.

    Raises:
        DemurError: It is malformed, or has too many values.
    """
    # Each value becomes an object many times its size.
    if text.count(b",") > _MAX_VALUES:
        raise too_many_files("The JSON has too many values")
    try:
        # `base64` wraps its lines, and shell scripts paste those into a string as they are.
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise DemurError(f"The JSON is malformed: {error}.", "bad_json") from error


def read_data_urls(body: bytes) -> list[bytes]:
    """Return the images in a JSON object. They are decoded later, so that a bad one fails alone.

    Raises:
        DemurError: The JSON is malformed, or holds options, no images or too many.
    """
    document = parse_json(body)
    if not isinstance(document, dict):
        raise _no_images()
    misplaced_options = document.keys() & Options.model_fields
    if misplaced_options:
        raise wrong_field(min(misplaced_options))

    values = [document[key] for key in IMAGE_FIELDS if key in document]
    if len(values) != 1:
        raise _no_images()
    (value,) = values
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise _no_images()
    if len(texts) > MAX_FILES:
        raise too_many_files(f"The JSON holds {len(texts):,} images")
    return [as_data_url(text) for text in texts]


def _no_images() -> DemurError:
    return UnprocessableError(
        f"The JSON must be an object with just one of the keys {', '.join(IMAGE_FIELDS)}, holding "
        "base64 or a data URL, or a list of those.",
        "missing_file",
    )
