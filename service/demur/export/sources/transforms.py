"""Compare demur's preprocessing with the transform that a network's author published."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.errors import DemurError
from demur.export.sources.source import Source
from demur.images.preprocessing import Preprocessing

Transform = Callable[[Image.Image], Any]
"""A function from a picture to the network's input, shaped [channels, height, width]."""

_GRADIENT_SIZES = ((301, 200), (180, 320), (256, 256), (500, 170))
_ODD_SIZES = ((333, 257), (281, 350), (199, 311), (421, 211))
_PLAIN_COLOURS = ((200, 90, 30), (20, 140, 250))
_PLAIN_SIZE = (64, 64)
_ROUNDING_TOLERANCE = 0.6  # In grey levels.
_LARGEST_ROUNDING = 4


class ReferenceTransform:
    """What the author's transform makes of a few pictures, to measure preprocessings against."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        self._gradients = [_gradient(width, height) for width, height in _GRADIENT_SIZES]
        self._gradient_inputs = [np.asarray(transform(picture)) for picture in self._gradients]
        self._plain = [Image.new("RGB", _PLAIN_SIZE, colour) for colour in _PLAIN_COLOURS]
        self._plain_inputs = [np.asarray(transform(picture)) for picture in self._plain]

    def difference(self, preprocessing: Preprocessing) -> float:
        """Return the mean difference in grey levels, on the picture where that is largest."""
        differences = []
        for picture, expected in zip(self._gradients, self._gradient_inputs, strict=True):
            found = _network_input(preprocessing, picture)
            differences.append(_mean_difference(found, expected, preprocessing))
        return max(differences)

    def has_same_geometry(self, preprocessing: Preprocessing) -> bool:
        """Return whether a preprocessing resizes and crops as the transform does."""
        # Libraries round sizes differently, which moves a picture by up to half a pixel.
        half_a_pixel = 128 / min(preprocessing.height, preprocessing.width)
        return self.difference(preprocessing) <= _ROUNDING_TOLERANCE + half_a_pixel

    def has_same_pixels(self, preprocessing: Preprocessing) -> bool:
        """Return whether no picture is moved even slightly, and no edge of its padding either."""
        gain, _ = preprocessing.affine
        for width, height in _GRADIENT_SIZES + _ODD_SIZES:
            picture = _gradient(width, height)
            expected = np.asarray(self._transform(picture))
            found = _network_input(preprocessing, picture)
            if _mean_difference(found, expected, preprocessing) > _ROUNDING_TOLERANCE:
                return False
            if np.abs(found - expected).max() > _LARGEST_ROUNDING * gain.max():
                return False
        return True

    def has_same_scaling(self, preprocessing: Preprocessing) -> bool:
        """Return whether a preprocessing scales and orders the channels as the transform does."""
        # The centre of a plain picture is the same whatever the geometry.
        differences = []
        for picture, expected in zip(self._plain, self._plain_inputs, strict=True):
            found = _network_input(preprocessing, picture)
            differences.append(_mean_difference(_centre(found), _centre(expected), preprocessing))
        return all(difference <= _ROUNDING_TOLERANCE for difference in differences)


def checked_against(transform: Transform, source: Source) -> Source:
    """Return the source, marked with where its preprocessing departs from the transform."""
    fields = dict(source.preprocessing)
    height, width = fields.pop("size")
    try:
        preprocessing = Preprocessing(height, width, **fields)
        reference = ReferenceTransform(transform)
    except (DemurError, RuntimeError):  # The author's settings contradict each other.
        return replace(source, scaling_known=False, geometry_known=False)
    return replace(
        source,
        scaling_known=reference.has_same_scaling(preprocessing),
        geometry_known=reference.has_same_geometry(preprocessing),
        geometry_exact=reference.has_same_pixels(preprocessing),
    )


def measure_scaling(transform: Transform, scale: float) -> dict[str, Any]:
    """Return the fields `colour`, `scale`, `mean` and `std` that give the transform's values."""
    black = _channel_values(transform, "black")
    white = _channel_values(transform, "white")
    red = _channel_values(transform, "red")
    if not (white > black).all():  # No such fields exist, as `has_same_scaling` will find.
        return {}

    if len(black) == 1:
        colour = "grey"
    elif red[0] > black[0]:
        colour = "rgb"
    else:
        colour = "bgr"
    # value = (scale × level − mean) / std, solved at the levels 0 and 255.
    std = 255 * scale / (white - black)
    mean = -black * std
    return {"colour": colour, "scale": scale, "mean": _rounded(mean), "std": _rounded(std)}


def _channel_values(transform: Transform, colour: str) -> NDArray[np.float64]:
    picture = Image.new("RGB", _PLAIN_SIZE, colour)
    tensor = np.asarray(transform(picture), float)
    return _centre(tensor).ravel()


def _rounded(values: NDArray[np.float64]) -> tuple[float, ...]:
    """Return the values without the noise of float32. Adding zero turns -0.0 into 0.0."""
    return tuple(float(f"{value:.6g}") + 0.0 for value in values)


def _gradient(width: int, height: int) -> Image.Image:
    """Return a picture whose colours tell where in it they lie."""
    x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    levels = 255 * np.stack([x, y, 1 - x * y], axis=2)
    return Image.fromarray(levels.round().astype(np.uint8))


def _centre(tensor: NDArray[Any]) -> NDArray[Any]:
    """Return the central pixel, shaped [channels, 1, 1]."""
    _, height, width = tensor.shape
    return tensor[:, height // 2, width // 2].reshape(-1, 1, 1)


def _network_input(preprocessing: Preprocessing, picture: Image.Image) -> NDArray[Any]:
    pixels = preprocessing.frame(picture)
    if preprocessing.colour == "bgr":
        pixels = pixels[..., ::-1]
    gain, offset = preprocessing.affine
    return np.asarray(pixels * gain + offset).transpose(2, 0, 1)


def _mean_difference(
    found: NDArray[Any], expected: NDArray[Any], preprocessing: Preprocessing
) -> float:
    """Return the mean absolute difference between two network inputs, in grey levels."""
    if found.shape != expected.shape or not np.isfinite(expected).all():
        return math.inf
    gain, _ = preprocessing.affine
    levels = np.abs(found - expected) / gain.reshape(-1, 1, 1)
    return float(levels.mean())
