"""The image files that the benchmarks send and read."""

import io
import struct
import zlib
from pathlib import Path

from PIL import Image

from demur.datasets.example import Example


def encoded(image: Image.Image, kind: str = "PNG", **options: object) -> bytes:
    """Return the image as a file, written with Pillow's `options` for that kind."""
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_claiming(width: int, height: int) -> bytes:
    """Return a PNG of one pixel whose header claims the given size."""
    file = bytearray(encoded(Image.new("L", (1, 1))))
    # The header's type and content are bytes 12 to 28, and their checksum follows them.
    struct.pack_into(">II", file, 16, width, height)
    struct.pack_into(">I", file, 29, zlib.crc32(file[12:29]))
    return bytes(file)


def write_folder(folder: Path, examples: list[Example]) -> None:
    """Write the examples as PNG files, in a folder for each class."""
    for row, example in enumerate(examples):
        path = folder / example.label / f"{row:05}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(example.source).save(path)
