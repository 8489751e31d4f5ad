"""Distinct real images, as the files that clients would send."""

import io
from collections.abc import Iterator
from functools import cache
from random import Random

from PIL import Image, ImageChops, ImageFilter, ImageOps

from benchmarks.datasets import data_folder, mnist_test, png
from demur.datasets.walking import image_files

_CAMERA = 4030, 3022  # Not multiples of 8, which is the harder case for reduced decoding.
_TILE = 500, 375


@cache
def digits() -> list[bytes]:
    return list(map(png, mnist_test()))


@cache
def web_photos(*folders: str) -> list[bytes]:
    paths = [p for f in folders or ("flowers", "imagewoof") for p in image_files(data_folder() / f)]
    Random(0).shuffle(paths)
    return [path.read_bytes() for path in paths]


def thumbnails() -> list[bytes]:
    return [_jpeg(ImageOps.contain(_opened(file), (128, 128))) for file in web_photos()]


@cache
def camera_photos() -> list[bytes]:
    return list(enlarged(web_photos()[:32]))


def enlarged(files: list[bytes]) -> Iterator[bytes]:
    """To 12 megapixels. The fine detail of other photos is laid over, so that the files are as
    large, and as slow to decode, as a camera's."""
    mosaic, tiles = Image.new("RGB", _CAMERA), iter(web_photos("flowers"))
    for left in range(0, _CAMERA[0], _TILE[0]):
        for top in range(0, _CAMERA[1], _TILE[1]):
            mosaic.paste(ImageOps.fit(_opened(next(tiles)), _TILE), (left, top))
    detail = ImageChops.subtract(mosaic, mosaic.filter(ImageFilter.BoxBlur(2)), offset=128)
    for file in files:
        yield _jpeg(ImageChops.add(ImageOps.fit(_opened(file), _CAMERA), detail, offset=-128))


def _opened(file: bytes) -> Image.Image:
    return Image.open(io.BytesIO(file)).convert("RGB")


def _jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
