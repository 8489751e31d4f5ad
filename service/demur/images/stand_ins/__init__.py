"""Generated pictures that stand in for foreign images, since demur ships nobody's photos.

The same arguments always give the same pictures. The kinds take turns, so any first part of the
pictures holds all of them.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice

import numpy as np
from numpy.random import Generator
from PIL import Image

from demur.images.sources import Pixels
from demur.images.stand_ins import marks, patterns, photos
from demur.images.stand_ins.drawing import Template

Kind = Callable[[Generator, Template], Image.Image]
"""Makes an RGB picture of the template's size."""

_PHOTO_KINDS = (
    photos.scene,
    photos.shapes,
    photos.noise,
    photos.scene,
    photos.leaves,
    photos.marble,
)
_PHOTO_COUNT = 300

_COMMON_MARKS = (marks.scribble, marks.loops, marks.sticks, marks.blob, marks.overlaid)
_TINY_KINDS = (
    *_COMMON_MARKS,
    *_COMMON_MARKS,
    marks.enclosed,
    marks.turned,
    photos.scene,
    photos.noise,
)
_TINY_COUNT = 800

_TEST_KINDS = (patterns.grating, patterns.cells, patterns.letters, patterns.static)
_TEST_COUNT = 120


def stand_ins(familiar: Sequence[Pixels], tiny: bool) -> Iterator[Pixels]:
    """Return pictures to fit on, of the same shape as the familiar ones.

    Args:
        familiar: Some familiar images, as the network reads them: [height, width, 1 or 3].
        tiny: Whether the network reads images of few pixels. It then knows little of the world, and
            must be shown near misses: marks in the set's own ink, and its own images spoilt.
    """
    if tiny:
        return _generate(_TINY_KINDS, _TINY_COUNT, familiar)
    return _generate(_PHOTO_KINDS, _PHOTO_COUNT, familiar)


def self_test_images(shape: tuple[int, int, int]) -> Iterator[Pixels]:
    """Return pictures of kinds that are never fitted, for export to test its flag on.

    Args:
        shape: Their height, their width, and 1 or 3 channels.
    """
    return _generate(_TEST_KINDS, _TEST_COUNT, [np.zeros(shape, np.uint8)])


def _generate(kinds: Sequence[Kind], count: int, familiar: Sequence[Pixels]) -> Iterator[Pixels]:
    random = np.random.default_rng(0)
    height, width, channels = familiar[0].shape
    mode = "L" if channels == 1 else "RGB"
    templates = [Template.of(pixels) for pixels in familiar]
    turns = zip(cycle(kinds), cycle(templates))
    for kind, template in islice(turns, count):
        picture = kind(random, template).resize((width, height)).convert(mode)
        yield np.asarray(picture).reshape(height, width, channels)
