"""What clients do to images without meaning anything by it."""

import io
from random import Random

from PIL import Image


def altered(picture: Image.Image, side: int, random: Random) -> Image.Image:
    """A copy that a person would call the same picture. `side` is the network's input size."""
    if min(picture.size) > side and random.random() < 0.5:
        zoom = min(1, random.uniform(0.8, 1.2) * side / min(picture.size))
        size = round(picture.width * zoom), round(picture.height * zoom)
        picture = picture.resize(size, Image.Resampling.BICUBIC)
    change, sign = random.uniform(0.07, 0.14), random.choice((-1, 1))
    match random.randrange(4):
        case 0:
            return as_jpeg(picture, random.randint(60, 90))
        case 1:
            return toned(picture, gain=1 + sign * change)
        case 2:
            return toned(picture, gain=1 - change, black=255 * change)
    return as_jpeg(toned(picture, 1 + sign * change, random.uniform(-25, 25)), quality=80)


def toned(picture: Image.Image, gain: float = 1, black: float = 0) -> Image.Image:
    return picture.point(lambda level: min(255, max(0, round(level * gain + black))))


def as_jpeg(picture: Image.Image, quality: int) -> Image.Image:
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)
