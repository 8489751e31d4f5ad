"""Read a PNG as a viewer does, where Pillow does not."""

import struct
import zlib
from collections.abc import Iterator

from PIL import ImageFile

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PICTURE_CHUNKS = frozenset({b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"})
_APPEARANCE_CHUNKS = frozenset({b"iCCP", b"eXIf"})
_CHUNK_HEADER = struct.Struct(">I4s")  # The length of the chunk's data, and its type.
_LENGTH_BYTES = 4
_CHECKSUM_BYTES = 4
_GREY_STEPS = {"L;2": 85, "L;4": 17}
"""What one level of a 2-bit or a 4-bit grey is worth in 8 bits."""
_TRAILING_ZEROS = bytes(64)


def load(image: ImageFile.ImageFile, data: bytes) -> None:
    """Decode an opened PNG, whose file is `data`.

    Raises:
        ValueError: The file is incomplete.
    """
    if data.endswith(_TRAILING_ZEROS) and b"IEND" not in data:
        raise ValueError("it ends in zeros, as an unfinished download does")
    raw_mode = str(image.tile[0].args)  # Loading empties the tiles.
    image.load()

    # Pillow rescales pixels to 8 bits, but not the colour that stands for transparency.
    transparent = image.info.get("transparency")
    if transparent is None:
        return
    if isinstance(transparent, str):  # It is a comment of that name, and not a colour.
        del image.info["transparency"]
    elif raw_mode in _GREY_STEPS:
        step = _GREY_STEPS[raw_mode]
        if transparent < step:  # A larger one has been rescaled, as newer Pillows do for grey.
            image.info["transparency"] = transparent * step
    elif raw_mode == "RGB;16B":
        image.info["transparency"] = tuple(level >> 8 for level in transparent)


def without_metadata(data: bytes) -> bytes | None:
    """Return a PNG with only the chunks that shape the picture.

    Pillow refuses a PNG for a long or corrupt comment, which viewers pass over.

    Returns:
        None if `data` is not a whole PNG, or has nothing to leave out.
    """
    if not data.startswith(_SIGNATURE) or b"IEND" not in data:
        return None
    kept = bytearray(_SIGNATURE)
    for chunk_type, chunk in _chunks(data):
        shapes_appearance = chunk_type in _APPEARANCE_CHUNKS and _is_intact(chunk)
        if chunk_type in _PICTURE_CHUNKS or shapes_appearance:
            kept += chunk
    if len(kept) == len(data):
        return None
    return bytes(kept)


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and the whole of each chunk, until what follows is no chunk."""
    start = len(_SIGNATURE)
    while start + _CHUNK_HEADER.size <= len(data):
        length, chunk_type = _CHUNK_HEADER.unpack_from(data, start)
        if not chunk_type.isalpha():
            return
        end = start + _CHUNK_HEADER.size + length + _CHECKSUM_BYTES
        yield chunk_type, memoryview(data)[start:end]
        start = end


def _is_intact(chunk: memoryview) -> bool:
    type_and_data = chunk[_LENGTH_BYTES:-_CHECKSUM_BYTES]
    checksum = int.from_bytes(chunk[-_CHECKSUM_BYTES:])
    return zlib.crc32(type_and_data) == checksum
