"""Drawings and symbols, framed as the page's pad frames them.

None is made by the code that makes export's stand-ins. Points are (x, y), with y downwards.
"""

from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from demur.datasets.example import Example
from demur.images.sources import Pixels
from demur.uncertainty.decision import Floats

# As in server/static/pad.js, which draws ten times finer than it sends.
_DETAIL = 10
_SIDE = 28 * _DETAIL
_BOX = 20 * _DETAIL
_STROKE = 25

_COUNT = 300
_TIME = np.linspace(0, 1, 150)
_TURN = 2 * np.pi * _TIME
_SYMBOLS = "#%*+=@<>~^×÷±≠≈∞√∑π←→↑↓↔¥WMKXHNEFRmwxk"
_PICTOGRAMS = "★♥♠♣♦☺▲■"
_FONTS = {
    "DejaVuSans": _SYMBOLS + _PICTOGRAMS,
    "DejaVuSans-Bold": _SYMBOLS + _PICTOGRAMS,
    "DejaVuSans-Oblique": _SYMBOLS,
    "DejaVuSansMono": _SYMBOLS + _PICTOGRAMS,
    "DejaVuSerif": _SYMBOLS,
    "DejaVuSerif-Bold": _SYMBOLS,
    "STIXGeneral": _SYMBOLS,
}
"""Those that come with matplotlib, and the characters to set in each."""

Strokes = list[Floats]


@cache
def drawings() -> dict[str, list[Example]]:
    """Return ordinary digits, and four kinds of marks that resemble none."""
    random = np.random.default_rng(1906)
    kinds = {
        "drawn digits": _by_hand(_digits(), random),
        "scribbles": [_framed([_scribble(random)]) for _ in range(_COUNT)],
        "loops": [_framed([_loops(random)]) for _ in range(_COUNT)],
        "doodles": _by_hand(_doodles(), random),
        "symbols": _symbols(),
    }
    sets = {}
    for kind, images in kinds.items():
        sets[kind] = [Example(f"{kind} {row}", image) for row, image in enumerate(images)]
    return sets


def _digits() -> list[Strokes]:
    return [
        [_arc(0.3, 0.5, 0.32, 0.5)],
        [_line((0.3, 0), (0.28, 1))],
        [_line(*_arc(0.3, 0.27, 0.3, 0.27, 190, 390), (0, 1), (0.72, 1))],
        [_line(*_arc(0.3, 0.24, 0.3, 0.24, 210, 450), *_arc(0.3, 0.74, 0.35, 0.26, 270, 510))],
        [_line((0.1, 0), (0, 0.55), (0.7, 0.55)), _line((0.55, 0), (0.55, 1))],
        [_line((0.68, 0), (0.1, 0), (0.05, 0.45), *_arc(0.28, 0.7, 0.35, 0.3, 240, 510))],
        [_line(*_arc(0.55, 0.7, 0.55, 0.7, 265, 180), *_arc(0.31, 0.73, 0.31, 0.27, 180, -180))],
        [_line((0, 0), (0.7, 0), (0.25, 1))],
        [_arc(0.3, 0.23, 0.25, 0.23), _arc(0.3, 0.73, 0.3, 0.27)],
        [_arc(0.3, 0.26, 0.29, 0.26), _line((0.59, 0.2), (0.52, 1))],
    ]


def _doodles() -> list[Strokes]:
    eyes = [_arc(0.33, 0.36, 0.02, 0.02), _arc(0.67, 0.36, 0.02, 0.02)]
    smiley = [_arc(0.5, 0.5, 0.5, 0.5), *eyes, _arc(0.5, 0.52, 0.26, 0.22, 20, 160)]
    corners = np.arange(6) * 4 * np.pi / 5
    star = [np.column_stack([np.sin(corners), -np.cos(corners)]) / 2]
    cross = [_line((0, 0), (1, 1)), _line((1, 0), (0, 1))]
    crossed_box = [_line((0, 0), (1, 0), (1, 1), (0, 1), (0, 0)), *cross]
    plus = [_line((0, 0.5), (1, 0.5)), _line((0.5, 0), (0.5, 1))]
    house = [_line((0, 0.4), (0.5, 0), (1, 0.4), (0, 0.4), (0, 1), (1, 1), (1, 0.4))]
    arrow = [_line((0, 0.5), (1, 0.5)), _line((0.7, 0.2), (1, 0.5), (0.7, 0.8))]
    spiral = [_polar(_TIME / 2, 2.5 * _TURN)]
    zigzag = [_line((0, 1), (0.2, 0), (0.4, 1), (0.6, 0), (0.8, 1), (1, 0))]
    triangle = [_line((0, 1), (0.5, 0), (1, 1), (0, 1))]
    uprights = [_line((x, 0), (x, 1)) for x in (0.3, 0.7)]
    grid = [*uprights, *(line[:, ::-1] for line in uprights)]
    lobes = -13 * np.cos(_TURN) + 5 * np.cos(2 * _TURN) + 2 * np.cos(3 * _TURN) + np.cos(4 * _TURN)
    heart = [np.column_stack([16 * np.sin(_TURN) ** 3, lobes]) / 32]
    figure = [
        _arc(0.5, 0.15, 0.15, 0.15),
        _line((0.5, 0.3), (0.5, 0.65), (0.25, 1)),
        _line((0.5, 0.65), (0.75, 1)),
        _line((0.2, 0.45), (0.8, 0.45)),
    ]
    wave = [np.column_stack([_TIME, 0.2 * np.sin(2 * _TURN)])]
    flower = [_polar(np.cos(2 * _TURN) / 2, _TURN)]
    pictures = [smiley, star, crossed_box, house, heart, figure, flower]
    return [*pictures, cross, plus, arrow, spiral, zigzag, triangle, grid, wave]


def _scribble(random: Generator) -> Floats:
    """Return a sum of three waves along each axis, which is not so thin as to be a 1."""
    while True:
        frequencies = random.uniform(1, 4.5, (3, 2))
        phases = random.uniform(0, 2 * np.pi, (3, 2))
        amplitudes = random.uniform(0.3, 1, (3, 2))
        line = (amplitudes * np.sin(_TURN[:, None, None] * frequencies + phases)).sum(1)
        length, width = np.linalg.svd(line - line.mean(0), compute_uv=False)
        if width > length / 3:
            return line


def _loops(random: Generator) -> Floats:
    """Return large loops that drift over the whole pad."""

    def drift() -> Floats:
        return np.sin(_TURN * random.uniform(0.4, 1.6) + random.uniform(0, 2 * np.pi))

    angle = _TURN * random.uniform(2.5, 5) + random.uniform(0, 2 * np.pi)
    return _polar(0.3 + 0.12 * drift(), angle) + 0.3 * np.column_stack([drift(), drift()])


def _symbols() -> list[Pixels]:
    folder = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    images = []
    for name, characters in _FONTS.items():
        font = ImageFont.truetype(folder / f"{name}.ttf", _BOX)
        for character in characters:
            page = Image.new("L", (3 * _BOX, 3 * _BOX))
            ImageDraw.Draw(page).text((_BOX, _BOX), character, 255, font)
            glyph = page.crop(page.getbbox())
            zoom = _BOX / max(glyph.size)
            canvas = Image.new("L", (_SIDE, _SIDE))
            canvas.paste(glyph.resize((round(glyph.width * zoom), round(glyph.height * zoom))))
            images.append(_centred(canvas))
    return images


def _by_hand(shapes: list[Strokes], random: Generator) -> list[Pixels]:
    """Return each shape many times, slanted and shaky."""
    images = []
    for strokes in shapes * (_COUNT // len(shapes)):
        slant = np.eye(2) + random.normal(0, 0.08, (2, 2))
        phase = random.uniform(0, 2 * np.pi, 2)
        shaky = []
        for stroke in strokes:
            steps = np.linspace(stroke[:-1], stroke[1:], 6, axis=1).reshape(-1, 2)
            shaky.append((steps + 0.025 * np.sin(5 * steps[:, ::-1] + phase)) @ slant)
        images.append(_framed(shaky))
    return images


def _framed(strokes: Strokes) -> Pixels:
    points = np.concatenate(strokes)
    zoom = (_BOX - _STROKE) / np.ptp(points, axis=0).max()
    canvas = Image.new("L", (_SIDE, _SIDE))
    pen = ImageDraw.Draw(canvas)
    for stroke in strokes:
        line = [tuple(point) for point in (stroke - points.min(0)) * zoom + _STROKE]
        pen.line(line, 255, _STROKE)
        for point in line:
            pen.circle(point, _STROKE // 2, 255)
    return _centred(canvas)


def _centred(canvas: Image.Image) -> Pixels:
    """Return 28 pixels a side, with the centre of mass in the middle of pixel 14."""
    ink = np.asarray(canvas, float)
    middle = (_SIDE + _DETAIL) / 2
    across = np.average(np.arange(_SIDE), weights=ink.sum(0))
    down = np.average(np.arange(_SIDE), weights=ink.sum(1))
    shifted = canvas.rotate(0, translate=(middle - across, middle - down))
    return np.asarray(shifted.reduce(_DETAIL))


def _line(*points: tuple[float, float] | Floats) -> Floats:
    return np.array(points, float)


def _arc(
    x: float, y: float, across: float, down: float, start: float = 0, end: float = 360
) -> Floats:
    """Return part of an ellipse, from its centre, its two radii and two angles in degrees."""
    angles = np.radians(np.linspace(start, end, 24))
    return np.column_stack([x + across * np.cos(angles), y + down * np.sin(angles)])


def _polar(radius: Floats, angle: Floats) -> Floats:
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])
