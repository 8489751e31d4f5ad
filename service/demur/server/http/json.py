"""Images sent as text: base64 or data URLs, alone or in a JSON object."""

import binascii
import json
from typing import Any

from demur.errors import DemurError, UnprocessableError
from demur.schema import Options
from demur.server.http.multipart import MAX_FILES, too_many_files, wrong_field

MAX_JSON_BYTES = 64 * 2**20
INLINE_JSON_BYTES = 256 * 1024
"""Longer JSON is parsed off the event loop."""
KEYS = ("file", "files", "image", "images")
_DATA_URL = b"data:"
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def is_json(start: bytes) -> bool:
    return start[:64].removeprefix(b"\xef\xbb\xbf").lstrip()[:1] in (b"{", b"[")


def parse_json(text: bytes) -> Any:
    # Each value becomes an object many times its size.
    if text.count(b",") > 4 * MAX_FILES:
        raise too_many_files("The JSON has too many values")
    try:
        # `base64` wraps its lines, and shell scripts paste those into a string as they are.
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise DemurError(f"The JSON is malformed: {error}.", "bad_json") from None


def data_urls(body: bytes) -> list[bytes]:
    """The images in a JSON object. They are decoded later, so that a bad one fails alone."""
    document = parse_json(body)
    fields = document if isinstance(document, dict) else {}
    if options := fields.keys() & Options.model_fields:
        raise wrong_field(min(options))
    values = [fields[key] for key in KEYS if key in fields]
    texts = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if len(values) != 1 or not texts or not all(isinstance(text, str) for text in texts):
        raise UnprocessableError(
            f"The JSON must be an object with just one of the keys {', '.join(KEYS)}, holding "
            "base64 or a data URL, or a list of those.",
            "missing_file",
        )
    if len(texts) > MAX_FILES:
        raise too_many_files(f"The JSON holds {len(texts):,} images")
    return list(map(as_data_url, texts))


def as_data_url(text: str) -> bytes:
    encoded = text.strip().encode(errors="replace")
    return encoded if encoded.startswith(_DATA_URL) else b"data:;base64," + encoded


def as_file(upload: bytes) -> bytes:
    if not upload.startswith(_DATA_URL):
        return upload
    text = upload.partition(b",")[2]
    digits = text.translate(_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise UnprocessableError(
            f"The text that begins {text[:24]!r} is not base64 ({error}). Send the image itself: "
            "the service opens no paths or URLs.",
            "bad_base64",
        ) from None
