"""What the kinds of picture share: a template to follow, random colours, and noise."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from demur.images.sources import Pixels

Floats = NDArray[np.float64]
Colour = tuple[int, ...]
Size = tuple[int, int]
"""A width and a height."""

_SHORTEST_SIDE = 8
_LONGEST_SIDE = 224
"""Pictures beyond these limits are drawn within them, and then resized."""


@dataclass(frozen=True)
class Template:
    """A familiar picture, which lends generated ones its size, and perhaps its ink and paper."""

    picture: Image.Image
    """In RGB."""

    @classmethod
    def of(cls, pixels: Pixels) -> Self:
        """Return the template of an image [height, width, 1 or 3]."""
        grey = pixels.shape[2] == 1
        picture = Image.fromarray(pixels[..., 0] if grey else pixels).convert("RGB")
        width, height = np.clip(picture.size, _SHORTEST_SIDE, _LONGEST_SIDE).tolist()
        return cls(picture.resize((width, height)))

    @property
    def size(self) -> Size:
        """The size to draw at."""
        return self.picture.size

    @cached_property
    def paper(self) -> Floats:
        """The usual colour of the border."""
        pixels = self._pixels
        border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
        return np.asarray(np.median(border, axis=0))

    @cached_property
    def ink(self) -> Pixels:
        """The colour that differs most from the paper."""
        colours = self._pixels.reshape(-1, 3)
        return np.asarray(colours[self._inkiness.argmax()])

    @cached_property
    def extent(self) -> float:
        """The share of the height or of the width that the ink spans, whichever is larger."""
        inkiness = self._inkiness
        places = np.argwhere(inkiness >= inkiness.max() / 4) / inkiness.shape
        one_pixel = 1 / max(self.size)
        return float(np.ptp(places, axis=0).max() + one_pixel)

    @cached_property
    def _pixels(self) -> Pixels:
        return np.asarray(self.picture)

    @cached_property
    def _inkiness(self) -> Floats:
        return np.asarray(np.abs(self._pixels - self.paper).sum(2))


def random_colour(random: Generator) -> Colour:
    """Return a colour. Dull ones are commoner than vivid ones."""
    grey = random.uniform(0, 255)
    vivid = random.uniform(0, 255, 3)
    levels = grey + random.uniform() * (vivid - grey)
    return tuple(levels.astype(int).tolist())


def two_colours(random: Generator, mix: Floats) -> Floats:
    """Return a blend of two random colours, given a mix [height, width, 1] from −1 to 1."""
    first = random_colour(random)
    second = random_colour(random)
    return np.asarray((1 + mix) / 2 * first + (1 - mix) / 2 * second)


def noise_field(random: Generator, size: Size, power: float, channels: int = 1) -> Floats:
    """Return noise [height, width, channels] of variance 1, whose spectrum is 1 / f ** power."""
    width, height = size
    frequencies = _frequencies(size)
    parts = random.standard_normal((channels, *frequencies.shape, 2))
    white = parts.view(complex)[..., 0]
    noise = np.fft.irfft2(white * frequencies**-power, (height, width))
    noise /= noise.std((1, 2), keepdims=True)
    return noise.transpose(1, 2, 0)


def as_picture(levels: Floats) -> Image.Image:
    """Return the picture with these levels, clipped to between 0 and 255."""
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


@lru_cache(maxsize=1)
def _frequencies(size: Size) -> Floats:
    width, height = size
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequencies[0, 0] = np.inf  # So that the noise has a mean of 0.
    return np.asarray(frequencies)
