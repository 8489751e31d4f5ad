"""Refuse the damaged JPEGs that Pillow would read."""

import io
import re

from PIL import Image, ImageFile

_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
_END_OF_IMAGE_PATTERN = re.compile(_END_OF_IMAGE)  # Three times as fast as bytes.find.
_MAX_SCANS = 100
"""Encoders write about ten. Each is a pass over the whole picture, however few bytes it has."""
_MISSING_BLOCK_COLOURS = (128, (128, 128, 128), (127, 127, 127, 127))
"""The grey that libjpeg gives a block with no data, in L, RGB and CMYK."""
_FILLER = bytes(range(1, 255)) * 4
"""Bytes that hold no marker, and so are decoded as picture data."""
_TRAILING_ZEROS = bytes(len(_FILLER))


def load(image: ImageFile.ImageFile, data: bytes) -> None:
    """Decode an opened JPEG, whose file is `data`.

    libjpeg completes a file that stops early, and Pillow passes over its warning.

    Raises:
        ValueError: The file is incomplete, or has so many scans that it would take too long.
    """
    assert image.fp is not None
    first_scan = image.fp.tell()
    end_marker = _END_OF_IMAGE_PATTERN.search(data, first_scan)
    end = -1 if end_marker is None else end_marker.start()
    if image.info.get("progressive") and data.count(_START_OF_SCAN, first_scan, end) > _MAX_SCANS:
        raise ValueError(f"it has over {_MAX_SCANS} scans")
    if end_marker is None and data.endswith(_TRAILING_ZEROS):
        raise ValueError("it ends in zeros, as an unfinished download does")
    image.load()
    if end_marker is not None and _stops_early(image, data, end):
        raise ValueError("its data stops before the picture is complete")


def irreducible_memory(image: ImageFile.ImageFile, data: bytes, full_pixels: int) -> int:
    """Return the bytes that `load` may hold, however small the picture that it decodes."""
    assert image.fp is not None
    copies = 2 * len(data)  # `_stops_early` makes them.
    channels = len(image.getbands())
    # Pillow has read up to the end of the first scan's header, whose length shows its channels.
    header_start = image.fp.tell() - 8 - 2 * channels
    has_every_channel = data.startswith(_START_OF_SCAN, header_start)
    if has_every_channel and not image.info.get("progressive"):
        return copies
    # Between scans, libjpeg keeps a 16-bit coefficient for every sample of the full picture.
    return copies + 2 * channels * full_pixels


def _stops_early(image: Image.Image, data: bytes, end: int) -> bool:
    """Return whether the end marker, at `end`, comes before the picture's last block."""
    last_pixel = image.getpixel((image.width - 1, image.height - 1))
    if last_pixel not in _MISSING_BLOCK_COLOURS:
        return False
    # Missing blocks come out grey. If they are truly grey, further data will not change them.
    extended = _preview(data[:end] + _FILLER + _END_OF_IMAGE)
    original = _preview(data[:end] + _END_OF_IMAGE)
    return extended != original


def _preview(data: bytes) -> bytes:
    """Return a JPEG's pixels at the smallest size that the decoder offers."""
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    image.draft(None, (1, 1))
    return image.tobytes()
