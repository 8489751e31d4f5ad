"""Image files that arrive as text, in base64 or as data URLs."""

import binascii

from demur.errors import UnprocessableError

_SCHEME = b"data:"
_WHITESPACE = b" \t\r\n"
_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def as_data_url(text: str) -> bytes:
    """Return base64 or a data URL as a data URL, so that it can be told from a file's bytes."""
    encoded = text.strip().encode(errors="replace")
    if encoded.startswith(_SCHEME):
        return encoded
    return b"data:;base64," + encoded


def as_file(upload: bytes) -> bytes:
    """Return the file that a data URL holds, or the upload itself if it is no data URL.

    Raises:
        UnprocessableError: The data URL does not hold base64.
    """
    if not upload.startswith(_SCHEME):
        return upload
    _, _, text = upload.partition(b",")
    digits = text.translate(_TO_STANDARD_ALPHABET, _WHITESPACE).rstrip(b"=")
    padding = b"=" * (-len(digits) % 4)
    try:
        return binascii.a2b_base64(digits + padding, strict_mode=True)
    except binascii.Error as error:
        raise UnprocessableError(
            f"The text that begins {text[:24]!r} is not base64 ({error}). Send the image itself: "
            "the service opens no paths or URLs.",
            "bad_base64",
        ) from error
