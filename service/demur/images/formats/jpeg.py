"""Where Pillow reads a JPEG that it should refuse."""

import io
import re

from PIL import Image, ImageFile

_SCAN, _END = b"\xff\xda", b"\xff\xd9"
_ENDS = re.compile(_END)  # Three times as fast as bytes.find.
_MOST_SCANS = 100
"""Encoders write about ten. Each is a pass over the whole picture, however few bytes it has."""
_NEUTRAL = (128, (128, 128, 128), (127, 127, 127, 127))
_FILLER = bytes(range(1, 255)) * 4


def load(image: ImageFile.ImageFile, data: bytes) -> None:
    """libjpeg completes a file that stops early, and Pillow passes over its warning."""
    assert image.fp is not None
    start = image.fp.tell()  # Of the first scan.
    end = found.start() if (found := _ENDS.search(data, start)) else -1
    if image.info.get("progressive") and data.count(_SCAN, start, end) > _MOST_SCANS:
        raise ValueError(f"it has over {_MOST_SCANS} scans")
    if end < 0 and data.endswith(bytes(len(_FILLER))):
        raise ValueError("it ends in zeros, as an unfinished download does")
    image.load()
    # Missing blocks come out grey. If they are truly grey, further data will not change them.
    if end >= 0 and image.getpixel((image.width - 1, image.height - 1)) in _NEUTRAL:
        extended = data[:end] + _FILLER + _END
        if _preview(extended) != _preview(data[:end] + _END):
            raise ValueError("its data stops before the picture is complete")


def _preview(data: bytes) -> bytes:
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    image.draft(None, (1, 1))
    return image.tobytes()
