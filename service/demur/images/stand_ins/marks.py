"""Near misses for tiny images: marks in a template's own ink, and the template itself spoilt.

A line is an array [points, 2], in any units.
"""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageOps

from demur.images.stand_ins.drawing import Floats, Template, as_picture, noise_field

_MASK_SIDE = 112
"""Marks are drawn at this size and then shrunk, which smooths their edges."""
_LEAST_EXTENT = 0.4
_ROUNDINGS = 3
_TURNS = (
    Image.Transpose.FLIP_TOP_BOTTOM,
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_180,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
)
"""All but the mirror image, which is often as familiar as the original."""


def turned(random: Generator, template: Template) -> Image.Image:
    """Return the template, flipped or turned."""
    turn = _TURNS[random.integers(len(_TURNS))]
    return template.picture.transpose(turn).resize(template.size)


def overlaid(random: Generator, template: Template) -> Image.Image:
    """Return the template with a turned copy drawn over it."""
    dark_paper = template.paper.mean() < 128
    combine = ImageChops.lighter if dark_paper else ImageChops.darker
    return combine(template.picture, turned(random, template))


def scribble(random: Generator, template: Template) -> Image.Image:
    """Return a few strokes, most of them curved."""
    count = random.integers(1, 4)
    zigzags = [random.random((random.integers(2, 10), 2)) for _ in range(count)]
    lines = [_rounded(line) if random.uniform() < 0.7 else line for line in zigzags]
    return _written(random, template, lines)


def loops(random: Generator, template: Template) -> Image.Image:
    """Return one long curve that crosses itself."""
    zigzag = random.random((random.integers(6, 20), 2))
    return _written(random, template, [_rounded(zigzag)])


def sticks(random: Generator, template: Template) -> Image.Image:
    """Return straight lines between the points of a coarse grid."""
    side = int(random.integers(3, 6))
    grid = np.indices((side, side)).reshape(2, -1).T.astype(float)
    lengths = random.integers(2, 4, random.integers(2, 5))
    lines = [random.permutation(grid)[:length] for length in lengths]
    return _written(random, template, lines)


def enclosed(random: Generator, template: Template) -> Image.Image:
    """Return a closed outline with a few short marks in it."""
    sides = random.choice([3, 4, 5, 24, 24])
    angles = np.linspace(0, 2 * np.pi, sides + 1) + random.uniform(0, 2 * np.pi)
    outline = _on_circle(angles) * random.uniform(0.85, 1, 2)
    places = random.uniform(-0.45, 0.45, (random.integers(2, 5), 2))
    marks = [place + random.normal(0, 0.2, (3, 2)) for place in places]
    return _written(random, template, [outline, *marks])


def blob(random: Generator, template: Template) -> Image.Image:
    """Return a shaded silhouette, which is symmetrical half of the time."""
    corners = random.integers(5, 14)
    angles = (np.arange(corners) + random.random(corners)) * 2 * np.pi / corners
    least_radius = random.uniform(0.2, 0.9)
    radii = random.uniform(least_radius, 1, (corners, 1)) * random.uniform(0.5, 1, 2)
    (outline,) = _framed(template, [_on_circle(angles) * radii], pen=0)

    mask = Image.new("L", (_MASK_SIDE, _MASK_SIDE))
    ImageDraw.Draw(mask).polygon(outline.ravel().tolist(), 255)
    if random.uniform() < 0.5:
        mask = ImageChops.lighter(mask, ImageOps.mirror(mask))
    texture = noise_field(random, template.size, random.uniform(0.3, 2)) * random.uniform(0, 0.2)
    shading = random.uniform(0.4, 1.2) + texture
    return _inked(template, mask, shading.clip(0, 1))


def _written(random: Generator, template: Template, lines: list[Floats]) -> Image.Image:
    """Return the lines, drawn with a pen of random width."""
    pen = int(random.integers(5, 14))
    mask = Image.new("L", (_MASK_SIDE, _MASK_SIDE))
    draw = ImageDraw.Draw(mask)
    for line in _framed(template, lines, pen):
        draw.line(line.ravel().tolist(), 255, pen)
        # Discs fill the gaps at the corners. Pillow's `joint="curve"` is several times slower.
        corners = line[1:-1]
        radius = pen / 2 - 1
        for box in np.hstack([corners - radius, corners + radius]).tolist():
            draw.ellipse(box, 255)
    return _inked(template, mask, 1.0)


def _framed(template: Template, lines: list[Floats], pen: int) -> list[Floats]:
    """Return the lines in the middle of the mask, as large as what is drawn in the template."""
    points = np.concatenate(lines)
    lowest = points.min(0)
    highest = points.max(0)
    middle = (lowest + highest) / 2
    span = max(_LEAST_EXTENT, template.extent) * _MASK_SIDE - pen
    zoom = span / (highest - lowest).max()
    return [(line - middle) * zoom + _MASK_SIDE / 2 for line in lines]


def _inked(template: Template, mask: Image.Image, strength: Floats | float) -> Image.Image:
    """Return the mask in the template's ink, and on its paper."""
    shrunk = mask.resize(template.size, Image.Resampling.BOX)
    cover = np.asarray(shrunk)[..., None] / 255 * strength
    return as_picture(template.paper + cover * (template.ink - template.paper))


def _rounded(line: Floats) -> Floats:
    """Return a smooth curve near a line, by Chaikin's corner cutting."""
    for _ in range(_ROUNDINGS):
        starts = line[:-1]
        steps = line[1:] - starts
        cuts = np.hstack([starts + steps / 4, starts + 3 * steps / 4]).reshape(-1, 2)
        line = np.concatenate([line[:1], cuts, line[-1:]])
    return line


def _on_circle(angles: Floats) -> Floats:
    return np.column_stack([np.cos(angles), np.sin(angles)])
