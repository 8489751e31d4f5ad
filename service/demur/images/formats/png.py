"""Where Pillow reads a PNG otherwise than a viewer does."""

import struct
import zlib
from collections.abc import Iterator

from PIL import ImageFile

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PICTURE = frozenset({b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"})
_APPEARANCE = frozenset({b"iCCP", b"eXIf"})
_GREY_STEPS = {"L;2": 85, "L;4": 17}


def load(image: ImageFile.ImageFile, data: bytes) -> None:
    """Pillow rescales pixels to 8 bits, but not the colour that stands for transparency."""
    if data.endswith(bytes(64)) and b"IEND" not in data:
        raise ValueError("it ends in zeros, as an unfinished download does")
    packing = str(image.tile[0].args)
    image.load()
    if isinstance(key := image.info.get("transparency"), str):  # A comment of that name.
        del image.info["transparency"]
    elif key is not None and packing in _GREY_STEPS:
        image.info["transparency"] = key * _GREY_STEPS[packing]
    elif key is not None and packing == "RGB;16B":
        image.info["transparency"] = tuple(level >> 8 for level in key)


def essentials(data: bytes) -> bytes:
    """A PNG with only the chunks that shape the picture. Other data stays as it is."""
    if not data.startswith(_SIGNATURE) or b"IEND" not in data:
        return data
    kept = bytearray(_SIGNATURE)
    for kind, chunk in _chunks(data):
        if kind in _PICTURE or (kind in _APPEARANCE and _is_intact(chunk)):
            kept += chunk
    return bytes(kept)


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    start, kind = len(_SIGNATURE), b"IHDR"
    while start + 8 <= len(data) and kind.isalpha():
        length, kind = struct.unpack_from(">I4s", data, start)
        yield kind, memoryview(data)[start : start + length + 12]
        start += length + 12


def _is_intact(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
