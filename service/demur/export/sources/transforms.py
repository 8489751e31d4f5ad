"""Compare demur's preprocessing with the transform that a network's author published."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.images.preprocessing import Preprocessing

Transform = Callable[[Image.Image], Any]
"""A picture to the network's input, shaped [channels, height, width]."""

_TRIAL_SIZES = ((301, 200), (180, 320), (256, 256), (500, 170))
_TRIAL_COLOURS = ((200, 90, 30), (20, 140, 250))
_ROUNDING = 0.6
"""In grey levels."""


class TransformTrial:
    """The author's tensors for a few pictures, against which preprocessings are measured."""

    def __init__(self, transform: Transform) -> None:
        self._pictures = [_ramps(*size) for size in _TRIAL_SIZES]
        self._tensors = [np.asarray(transform(picture)) for picture in self._pictures]
        self._flat = [Image.new("RGB", (64, 64), colour) for colour in _TRIAL_COLOURS]
        self._flat_values = [_centre(np.asarray(transform(picture))) for picture in self._flat]

    def gap(self, preprocessing: Preprocessing) -> float:
        """The mean difference in grey levels, on the picture where that is largest."""
        gaps = [
            _mean_gap(_network_input(preprocessing, picture), tensor, preprocessing)
            for picture, tensor in zip(self._pictures, self._tensors, strict=True)
        ]
        return max(gaps)

    def has_same_geometry(self, preprocessing: Preprocessing) -> bool:
        # Libraries round sizes differently, which moves a picture by up to half a pixel.
        half_a_pixel = 128 / min(preprocessing.height, preprocessing.width)
        return self.gap(preprocessing) <= _ROUNDING + half_a_pixel

    def has_same_scaling(self, preprocessing: Preprocessing) -> bool:
        """Plain pictures show the scaling and the order of the channels, whatever the geometry."""
        return all(
            _mean_gap(_centre(_network_input(preprocessing, picture)), values, preprocessing)
            <= _ROUNDING
            for picture, values in zip(self._flat, self._flat_values, strict=True)
        )


def measured_scaling(transform: Transform, scale: float) -> dict[str, Any]:
    """The fields `colour`, `scale`, `mean` and `std` that give the transform's values."""
    black, white, red = (
        _centre(np.asarray(transform(Image.new("RGB", (64, 64), name)), float)).ravel()
        for name in ("black", "white", "red")
    )
    if not (white > black).all():  # No such fields exist, as `has_same_scaling` will find.
        return {}
    colour = "grey" if len(black) == 1 else "rgb" if red[0] > black[0] else "bgr"
    std = 255 * scale / (white - black)
    return {"colour": colour, "scale": scale, "mean": _tidy(-black * std), "std": _tidy(std)}


def _tidy(values: NDArray[np.float64]) -> tuple[float, ...]:
    """Without the noise of float32."""
    return tuple(float(f"{value:.6g}") + 0.0 for value in values)


def _ramps(width: int, height: int) -> Image.Image:
    """A picture whose colours tell where in it they lie."""
    x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    levels = 255 * np.stack([x, y, 1 - x * y], axis=2)
    return Image.fromarray(levels.round().astype(np.uint8))


def _centre(tensor: NDArray[Any]) -> NDArray[Any]:
    _, height, width = tensor.shape
    return tensor[:, height // 2, width // 2].reshape(-1, 1, 1)


def _network_input(preprocessing: Preprocessing, picture: Image.Image) -> NDArray[Any]:
    pixels = preprocessing.frame(picture)
    if preprocessing.colour == "bgr":
        pixels = pixels[..., ::-1]
    gain, offset = preprocessing.affine
    return np.asarray(pixels * gain + offset).transpose(2, 0, 1)


def _mean_gap(found: NDArray[Any], expected: NDArray[Any], preprocessing: Preprocessing) -> float:
    if found.shape != expected.shape or not np.isfinite(expected).all():
        return math.inf
    gain, _ = preprocessing.affine
    return float(np.mean(np.abs(found - expected) / gain.reshape(-1, 1, 1)))
