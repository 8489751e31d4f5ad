"""Kinds of picture that are like photographs. They take only their size from the template."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from demur.images.stand_ins.drawing import (
    Colour,
    Template,
    as_picture,
    noise_field,
    random_colour,
    two_colours,
)

_SHADOW_OPACITY = 0.6


def noise(random: Generator, template: Template) -> Image.Image:
    """Return coloured clouds, from grainy to smooth."""
    brightness = random.normal(0, 30, (3, 1))
    tints = random.normal(0, 15, (3, 3)) * random.uniform()
    clouds = noise_field(random, template.size, random.uniform(0.5, 2), channels=3)
    return as_picture(clouds @ (brightness + tints) + random_colour(random))


def marble(random: Generator, template: Template) -> Image.Image:
    """Return veins of two colours, unevenly lit."""
    fields = noise_field(random, template.size, random.uniform(1.3, 2.6), channels=2)
    veins = np.sin(fields[..., :1] * random.uniform(1, 8))
    light = 1 + fields[..., 1:] / 4
    return as_picture(two_colours(random, veins) * light)


def shapes(random: Generator, template: Template) -> Image.Image:
    """Return a few flat shapes on a flat ground."""
    picture = Image.new("RGB", template.size, random_colour(random))
    for scale in random.uniform(0.05, 0.4, random.integers(1, 15)):
        _draw_shape(random, picture, scale, random_colour(random))
    return picture


def leaves(random: Generator, template: Template) -> Image.Image:
    """Return dead leaves: many shapes, the smaller the commoner, as in photographs."""
    picture = Image.new("RGB", template.size, random_colour(random))
    palette = np.array([random_colour(random) for _ in range(random.integers(3, 12))])
    inverse_areas = random.uniform(1, 600, random.integers(30, 300))
    for scale in np.sort(inverse_areas) ** -0.5:
        shade = palette[random.integers(len(palette))] * random.uniform(0.6, 1.3)
        fill = tuple(shade.clip(0, 255).astype(int).tolist())
        _draw_shape(random, picture, scale, fill)
    blur = random.uniform(0, 0.005) * min(template.size)
    return picture.filter(ImageFilter.GaussianBlur(blur))


def scene(random: Generator, template: Template) -> Image.Image:
    """Return textured objects that cast shadows on a textured ground."""
    picture = _texture(random, template)
    offset = min(template.size) / 50
    for _ in range(random.integers(2, 7)):
        silhouette = _silhouette(random, template)
        picture.paste((0, 0, 0), mask=_shadow(silhouette, offset))
        softened = silhouette.filter(ImageFilter.GaussianBlur(offset / 5))
        picture.paste(_texture(random, template), mask=softened)
    return picture


def _texture(random: Generator, template: Template) -> Image.Image:
    kinds = (noise, marble, _surface, _surface)
    kind = kinds[random.integers(len(kinds))]
    return kind(random, template)


def _surface(random: Generator, template: Template) -> Image.Image:
    """Return one colour, grainy and unevenly lit."""
    grain = noise_field(random, template.size, random.uniform(0, 1)) * random.uniform(0, 25)
    light = 1 + 0.3 * noise_field(random, template.size, 2.5)
    return as_picture(light * random_colour(random) + grain)


def _silhouette(random: Generator, template: Template) -> Image.Image:
    """Return the mask of an object: ragged patches, or a few shapes."""
    if random.uniform() < 0.4:
        heights = noise_field(random, template.size, 2.3)[..., 0]
        inside = heights > random.uniform(0.3, 1.2)
        return as_picture(np.where(inside, 255.0, 0.0))
    mask = Image.new("L", template.size)
    for scale in random.uniform(0.1, 0.45, random.integers(1, 4)):
        _draw_shape(random, mask, scale, (255,))
    return mask


def _shadow(silhouette: Image.Image, offset: float) -> Image.Image:
    """Return the mask of an object's shadow."""
    shifted = ImageChops.offset(silhouette, int(offset))
    blurred = shifted.filter(ImageFilter.GaussianBlur(1.5 * offset))
    return Image.blend(Image.new("L", silhouette.size), blurred, _SHADOW_OPACITY)


def _draw_shape(random: Generator, picture: Image.Image, scale: float, fill: Colour) -> None:
    """Draw a shape anywhere, whose radius is about `scale` times the picture's shorter side."""
    draw = ImageDraw.Draw(picture)
    centre = random.random(2) * picture.size
    radii = scale * min(picture.size) * random.uniform(0.3, 1, 2)
    box = [*(centre - radii), *(centre + radii)]
    match random.integers(3):
        case 0:
            draw.ellipse(box, fill)
        case 1:
            draw.rectangle(box, fill)
        case _:
            corners = centre + 1.5 * radii * random.uniform(-1, 1, (random.integers(3, 7), 2))
            draw.polygon(corners.ravel().tolist(), fill)
