"""The harmless changes that clients make to images: resizing, exposure and JPEG compression."""

import io
from random import Random

import numpy as np
from PIL import Image


def augment(picture: Image.Image, side: int, random: Random) -> Image.Image:
    """Return a randomly changed copy that a person would call the same picture.

    Args:
        picture: The picture to copy.
        side: The network's input size. Half of the larger pictures are shrunk to about this.
        random: The source of every choice.
    """
    shorter_side = min(picture.size)
    if shorter_side > side and random.random() < 0.5:
        zoom = min(1, random.uniform(0.8, 1.2) * side / shorter_side)
        width = round(picture.width * zoom)
        height = round(picture.height * zoom)
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)

    change = random.uniform(0.07, 0.14)
    sign = random.choice((-1, 1))
    gain = 1 + sign * change
    match random.choice(("compression", "exposure", "haze", "all")):
        case "compression":
            return as_jpeg(picture, quality=random.randint(60, 90))
        case "exposure":
            return adjust_levels(picture, gain=gain)
        case "haze":
            return adjust_levels(picture, gain=1 - change, black=255 * change)
        case _:
            picture = adjust_levels(picture, gain=gain, black=random.uniform(-25, 25))
            return as_jpeg(picture, quality=80)


def adjust_levels(picture: Image.Image, gain: float = 1, black: float = 0) -> Image.Image:
    """Return a copy in which each level is multiplied by `gain` and raised by `black`."""
    levels = (np.arange(256) * gain + black).round().clip(0, 255)
    table = levels.astype(np.uint8).tolist()
    return picture.point(table * len(picture.getbands()))


def as_jpeg(picture: Image.Image, quality: int) -> Image.Image:
    """Return the picture as it is after being saved as a JPEG."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=quality)
    return Image.open(file)
