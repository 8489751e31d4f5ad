"""Kinds of picture that are never fitted, so that export can test its flag on them."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from demur.images.stand_ins.drawing import Template, as_picture, random_colour, two_colours

_TEXT_ROWS = 14
_TEXT_COLUMNS = 30
_LEAST_ROW_HEIGHT = 12
_LEAST_COLUMN_WIDTH = 4
"""In pixels, on average over a row."""


def grating(random: Generator, template: Template) -> Image.Image:
    """Return stripes or checks, at any angle."""
    width, height = template.size
    y, x = np.mgrid[:height, :width] / min(template.size) * random.uniform(8, 70)
    turned = (x + 1j * y) * np.exp(1j * random.uniform(0, np.pi))
    waves = np.sin(turned.real)
    if random.uniform() < 0.5:
        waves *= np.sin(turned.imag)
    sharpened = waves[..., None] * random.uniform(1, 6)
    return as_picture(two_colours(random, sharpened.clip(-1, 1)))


def cells(random: Generator, template: Template) -> Image.Image:
    """Return a mosaic, in which each pixel has the colour of the nearest of some points."""
    width, height = template.size
    centres = random.random((random.integers(5, 40), 2)) * template.size
    across = np.arange(width)[None, :, None] - centres[:, 0]
    down = np.arange(height)[:, None, None] - centres[:, 1]
    nearest = (across**2 + down**2).argmin(2)
    colours = np.array([random_colour(random) for _ in centres], float)
    return as_picture(colours[nearest])


def letters(random: Generator, template: Template) -> Image.Image:
    """Return the corner of a page of random characters."""
    side = int(random.integers(24, 160))
    page = Image.new("RGB", (side, side), random_colour(random))
    codes = random.integers(ord("!"), ord("~") + 1, (_TEXT_ROWS, _TEXT_COLUMNS))
    # A character takes as long to set when it falls off the page.
    visible = codes[: side // _LEAST_ROW_HEIGHT + 1, : side // _LEAST_COLUMN_WIDTH + 1]
    rows = ["".join(map(chr, row)) for row in visible]
    ImageDraw.Draw(page).text((0, 0), "\n".join(rows), random_colour(random))
    return page.resize(template.size)


def static(random: Generator, template: Template) -> Image.Image:
    """Return squares of random colours."""
    side = int(random.integers(8, 64))
    grains = as_picture(random.uniform(0, 255, (side, side, 3)))
    return grains.resize(template.size, Image.Resampling.NEAREST)
