"""Generated pictures that stand in for foreign images, since demur ships nobody's photos.

The same arguments always give the same pictures. The kinds take turns, so any first part of the
pictures holds all of them.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps

Floats = NDArray[np.float64]
Pixels = NDArray[np.uint8]
Kind = Callable[[Generator, Image.Image], Image.Image]
"""Makes an RGB picture of the size of a familiar one, which most kinds use for nothing else."""

_PHOTO_COUNT, _TINY_COUNT = 300, 800
_TEST_COUNT = 120
_LONGEST_SIDE = 224
"""Larger pictures are drawn at this size and then enlarged."""
_PEN_SIDE = 112


def stand_ins(familiar: Sequence[Pixels], tiny: bool) -> Iterator[Pixels]:
    """Return pictures to fit on, of the shape of `familiar`'s: [height, width, 1 or 3].

    Args:
        familiar: Some familiar images, as the network reads them.
        tiny: Whether the network reads images of few pixels. It then knows little of the world, and
            must be shown near misses: marks in the set's own ink, and its own images spoilt.
    """
    if tiny:
        kinds = (_scribble, _loops, _sticks, _blob, _overlaid) * 2 + (
            _enclosed,
            _turned,
            _scene,
            _noise,
        )
        return _generate(kinds, _TINY_COUNT, familiar)
    return _generate((_scene, _shapes, _noise, _scene, _leaves, _marble), _PHOTO_COUNT, familiar)


def self_test_images(shape: tuple[int, int, int]) -> Iterator[Pixels]:
    """Return pictures of kinds that are never fitted, for export to test its flag on."""
    return _generate(
        (_grating, _cells, _letters, _static), _TEST_COUNT, [np.zeros(shape, np.uint8)]
    )


def _generate(kinds: Sequence[Kind], count: int, familiar: Sequence[Pixels]) -> Iterator[Pixels]:
    random = np.random.default_rng(0)
    height, width, channels = familiar[0].shape
    for kind, pixels in islice(zip(cycle(kinds), cycle(familiar)), count):
        own = Image.fromarray(pixels[..., 0] if channels == 1 else pixels).convert("RGB")
        own = own.resize(
            (int(np.clip(width, 8, _LONGEST_SIDE)), int(np.clip(height, 8, _LONGEST_SIDE)))
        )
        picture = kind(random, own).resize((width, height)).convert("L" if channels == 1 else "RGB")
        yield np.asarray(picture).reshape(height, width, channels)


# Kinds that are like photographs.


def _noise(random: Generator, own: Image.Image) -> Image.Image:
    mixing = random.normal(0, 30, (3, 1)) + random.normal(0, 15, (3, 3)) * random.uniform()
    return _picture(_field(random, own, random.uniform(0.5, 2), 3) @ mixing + _colour(random))


def _marble(random: Generator, own: Image.Image) -> Image.Image:
    veins, light = np.split(_field(random, own, random.uniform(1.3, 2.6), 2), 2, axis=2)
    return _picture(_two_colours(random, np.sin(veins * random.uniform(1, 8))) * (1 + light / 4))


def _surface(random: Generator, own: Image.Image) -> Image.Image:
    grain = _field(random, own, random.uniform(0, 1)) * random.uniform(0, 25)
    return _picture((1 + 0.3 * _field(random, own, 2.5)) * _colour(random) + grain)


def _shapes(random: Generator, own: Image.Image) -> Image.Image:
    picture = Image.new("RGB", own.size, _colour(random))
    for size in random.uniform(0.05, 0.4, random.integers(1, 15)):
        _draw_shape(random, picture, size, _colour(random))
    return picture


def _leaves(random: Generator, own: Image.Image) -> Image.Image:
    """Dead leaves: many shapes, the smaller the commoner, have the statistics of photographs."""
    picture = Image.new("RGB", own.size, _colour(random))
    palette = [_colour(random) for _ in range(random.integers(3, 12))]
    for size in np.sort(random.uniform(1, 600, random.integers(30, 300))) ** -0.5:
        shade = random.choice(palette) * random.uniform(0.6, 1.3)
        _draw_shape(random, picture, size, tuple(int(level) for level in shade.clip(0, 255)))
    return picture.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.005) * min(own.size)))


def _scene(random: Generator, own: Image.Image) -> Image.Image:
    """Textured objects that cast shadows on a textured ground."""

    def texture() -> Image.Image:
        return (_noise, _marble, _surface, _surface)[random.integers(4)](random, own)

    picture, step = texture(), min(own.size) / 50
    for _ in range(random.integers(2, 7)):
        if random.uniform() < 0.4:
            mask = _picture(255.0 * (_field(random, own, 2.3)[..., 0] > random.uniform(0.3, 1.2)))
        else:
            mask = Image.new("L", own.size)
            for size in random.uniform(0.1, 0.45, random.integers(1, 4)):
                _draw_shape(random, mask, size, (255,))
        shadow = ImageChops.offset(mask, int(step)).filter(ImageFilter.GaussianBlur(1.5 * step))
        picture.paste((0, 0, 0), mask=shadow.point(lambda level: 0.6 * level))
        picture.paste(texture(), mask=mask.filter(ImageFilter.GaussianBlur(step / 5)))
    return picture


# Near misses, for tiny images.


def _turned(random: Generator, own: Image.Image) -> Image.Image:
    """Any flip or turn but the mirror image, which is often as familiar as the original."""
    return own.transpose(Image.Transpose(int(random.integers(1, 7)))).resize(own.size)


def _overlaid(random: Generator, own: Image.Image) -> Image.Image:
    combine = ImageChops.lighter if _paper(own).mean() < 128 else ImageChops.darker
    return combine(own, _turned(random, own))


def _scribble(random: Generator, own: Image.Image) -> Image.Image:
    corners = [random.random((random.integers(2, 10), 2)) for _ in range(random.integers(1, 4))]
    return _written(random, own, [_rounded(c) if random.uniform() < 0.7 else c for c in corners])


def _loops(random: Generator, own: Image.Image) -> Image.Image:
    return _written(random, own, [_rounded(random.random((random.integers(6, 20), 2)))])


def _sticks(random: Generator, own: Image.Image) -> Image.Image:
    """Straight lines between the points of a coarse grid."""
    side = random.integers(3, 6)
    grid = np.argwhere(np.ones((side, side))).astype(float)
    lengths = random.integers(2, 4, random.integers(2, 5))
    return _written(random, own, [random.permutation(grid)[:length] for length in lengths])


def _enclosed(random: Generator, own: Image.Image) -> Image.Image:
    """A closed outline with a few short marks in it."""
    sides = random.choice([3, 4, 5, 24, 24])
    angles = np.linspace(0, 2 * np.pi, sides + 1) + random.uniform(0, 2 * np.pi)
    outline = np.column_stack([np.cos(angles), np.sin(angles)]) * random.uniform(0.85, 1, 2)
    places = random.uniform(-0.45, 0.45, (random.integers(2, 5), 2))
    marks = [place + random.normal(0, 0.2, (3, 2)) for place in places]
    return _written(random, own, [outline, *marks])


def _blob(random: Generator, own: Image.Image) -> Image.Image:
    """A shaded silhouette."""
    count = random.integers(5, 14)
    angles = (np.arange(count) + random.random(count)) * 2 * np.pi / count
    radii = random.uniform(random.uniform(0.2, 0.9), 1, (count, 1)) * random.uniform(0.5, 1, 2)
    (outline,) = _framed(own, [np.column_stack([np.cos(angles), np.sin(angles)]) * radii], 0)
    mask = Image.new("L", (_PEN_SIDE, _PEN_SIDE))
    ImageDraw.Draw(mask).polygon(outline, 255)
    if random.uniform() < 0.5:
        mask = ImageChops.lighter(mask, ImageOps.mirror(mask))
    texture = _field(random, own, random.uniform(0.3, 2)) * random.uniform(0, 0.2)
    return _inked(own, mask, (random.uniform(0.4, 1.2) + texture).clip(0, 1))


def _written(random: Generator, own: Image.Image, lines: list[Floats]) -> Image.Image:
    mask, pen = Image.new("L", (_PEN_SIDE, _PEN_SIDE)), int(random.integers(5, 14))
    for line in _framed(own, lines, pen):
        ImageDraw.Draw(mask).line(line, 255, pen, "curve")
    return _inked(own, mask, 1.0)


def _framed(own: Image.Image, lines: list[Floats], pen: int) -> list[list[float]]:
    """Return the lines in the middle of the mask, as large as what is drawn in `own`."""
    marks = np.abs(np.asarray(own) - _paper(own)).sum(2)
    places = np.argwhere(marks >= marks.max() / 4) / marks.shape
    extent = max(0.4, np.ptp(places, axis=0).max() + 1 / max(own.size)) * _PEN_SIDE - pen
    points = np.concatenate(lines)
    middle, zoom = (points.min(0) + points.max(0)) / 2, extent / np.ptp(points, axis=0).max()
    return [((line - middle) * zoom + _PEN_SIDE / 2).ravel().tolist() for line in lines]


def _inked(own: Image.Image, mask: Image.Image, strength: Floats | float) -> Image.Image:
    """Return the mask in the ink, and on the paper, of `own`."""
    colours, paper = np.asarray(own).reshape(-1, 3), _paper(own)
    ink = colours[np.abs(colours - paper).sum(1).argmax()]
    cover = np.asarray(mask.resize(own.size, Image.Resampling.BOX))[..., None] / 255 * strength
    return _picture(paper + cover * (ink - paper))


def _paper(own: Image.Image) -> Floats:
    """Return the usual colour of the border."""
    pixels = np.asarray(own)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    return np.asarray(np.median(border, axis=0))


def _rounded(points: Floats) -> Floats:
    """Chaikin's corner cutting."""
    for _ in range(3):
        starts, steps = points[:-1], np.diff(points, axis=0)
        cuts = np.stack([starts + steps / 4, starts + 3 * steps / 4], axis=1).reshape(-1, 2)
        points = np.concatenate([points[:1], cuts, points[-1:]])
    return points


# Kinds that are never fitted.


def _grating(random: Generator, own: Image.Image) -> Image.Image:
    y, x = np.mgrid[: own.height, : own.width] / min(own.size) * random.uniform(8, 70)
    turned = (x + 1j * y) * np.exp(1j * random.uniform(0, np.pi))
    waves = np.sin(turned.real) * (np.sin(turned.imag) if random.uniform() < 0.5 else 1)
    return _picture(_two_colours(random, (waves[..., None] * random.uniform(1, 6)).clip(-1, 1)))


def _cells(random: Generator, own: Image.Image) -> Image.Image:
    centres = random.random((random.integers(5, 40), 2)) * own.size
    y, x = np.mgrid[: own.height, : own.width][..., None]
    nearest = np.hypot(x - centres[:, 0], y - centres[:, 1]).argmin(2)
    return _picture(np.array([_colour(random) for _ in centres], float)[nearest])


def _letters(random: Generator, own: Image.Image) -> Image.Image:
    page = Image.new("RGB", (int(random.integers(24, 160)),) * 2, _colour(random))
    rows = ("".join(map(chr, row)) for row in random.integers(33, 127, (14, 30)))
    ImageDraw.Draw(page).text((0, 0), "\n".join(rows), _colour(random))
    return page.resize(own.size)


def _static(random: Generator, own: Image.Image) -> Image.Image:
    side = int(random.integers(8, 64))
    grains = _picture(random.uniform(0, 255, (side, side, 3)))
    return grains.resize(own.size, Image.Resampling.NEAREST)


# What the kinds share.


def _colour(random: Generator) -> tuple[int, ...]:
    """Dull colours are commoner than vivid ones."""
    grey, vivid = random.uniform(0, 255), random.uniform(0, 255, 3)
    return tuple(int(level) for level in grey + random.uniform() * (vivid - grey))


def _two_colours(random: Generator, mix: Floats) -> Floats:
    """`mix` [height, width, 1] goes from −1 to 1."""
    return np.asarray((1 + mix) / 2 * _colour(random) + (1 - mix) / 2 * _colour(random))


def _field(random: Generator, own: Image.Image, power: float, channels: int = 1) -> Floats:
    """Return noise [height, width, channels] of variance 1, whose spectrum is 1 / f ** power."""
    frequencies = np.hypot(np.fft.fftfreq(own.height)[:, None], np.fft.rfftfreq(own.width))
    frequencies[0, 0] = np.inf
    phases = random.standard_normal((channels, *frequencies.shape, 2)).view(complex)[..., 0]
    noise = np.fft.irfft2(phases / frequencies**power, (own.height, own.width))
    return np.asarray((noise / noise.std((1, 2), keepdims=True)).transpose(1, 2, 0))


def _draw_shape(
    random: Generator, picture: Image.Image, size: float, fill: tuple[int, ...]
) -> None:
    draw, centre = ImageDraw.Draw(picture), random.random(2) * picture.size
    half = size * min(picture.size) * random.uniform(0.3, 1, 2)
    match random.integers(3):
        case 0:
            draw.ellipse([*(centre - half), *(centre + half)], fill)
        case 1:
            draw.rectangle([*(centre - half), *(centre + half)], fill)
        case _:
            corners = centre + 1.5 * half * random.uniform(-1, 1, (random.integers(3, 7), 2))
            draw.polygon(corners.ravel().tolist(), fill)


def _picture(levels: Floats) -> Image.Image:
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))
