"""Turn a picture into the bytes that a bundle's graph reads. The graph normalises them."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.errors import DemurError, UnprocessableError
from demur.images.appearance import as_seen
from demur.images.decoding import EncodedImage, damaged
from demur.images.geometry import Fit, Geometry, Interpolation
from demur.images.reduction import Extent
from demur.images.sources import (
    Frames,
    ImageLike,
    Pixels,
    frames_of,
    open_source,
    stored,
)
from demur.system.spelling import option

_TINY_PIXELS = 64 * 64

Colour = Literal["grey", "rgb", "bgr"]


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a network's input.

    It is fitted to height × width, and the network gets (pixel × scale − mean) / std.

    Raises:
        DemurError: A setting is out of range, or does not go with another.
    """

    height: int
    width: int
    colour: Colour = "rgb"
    fit: Fit = "stretch"
    resize: int | None = None
    """The size before the centre is cut out: of the shorter side with `crop`, and of both sides
    with `stretch`."""
    crop_rounds_down: bool = False
    """Where the margin is odd, transformers rounds its half down, and torchvision to even."""
    interpolation: Interpolation = "bilinear"
    background: int = 255
    """The grey level behind transparency, and around a padded picture."""
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    frames: int = 1
    """How many images the network takes at once, one after another along the channels."""
    reduced_decoding: bool = False
    """Whether a large JPEG is decoded at a half, a quarter or an eighth of its size."""
    unreduced_pixels: int = 2_100_000
    """A JPEG of no more pixels than this is decoded in full."""
    oversampling: float = 3.0
    """How many decoded pixels there are at least, along a side, for one that the network gets."""
    resize_box: tuple[int, int] | None = None
    """In place of `resize`, a height and a width that the picture covers with `crop`, fills with
    `stretch`, or lies within with `pad`, before its centre is cut out or padded."""
    padding: tuple[int, int, int] | None = None
    """The colour around a picture that `resize_box` leaves too small, if not `background`."""

    def __post_init__(self) -> None:
        _check_choice("colour", self.colour, get_args(Colour))
        _check_choice("fit", self.fit, get_args(Fit))
        _check_choice("interpolation", self.interpolation, get_args(Interpolation))
        self._check_sizes()
        if self.frames not in (1, 2):
            raise DemurError(f"{option('frames')} is 1 or 2.")
        self._check_levels()

    def _check_sizes(self) -> None:
        if min(self.height, self.width) <= 0:
            raise DemurError(f"{option('size')} must be positive.")
        if not self.oversampling >= 1:
            raise DemurError("oversampling must be at least 1.")
        if self.resize is not None:
            too_small = self.resize < max(self.height, self.width)
            if too_small or self.fit == "pad":
                raise DemurError(
                    f"{option('resize')} must be at least {option('size')}, and does not go with "
                    f"{option('fit', 'pad')}."
                )
        if self.resize_box is not None:
            is_empty = min(self.resize_box) <= 0
            if is_empty or self.resize is not None:
                raise DemurError(
                    f"resize_box must be positive, and does not go with {option('resize')}."
                )

    def _check_levels(self) -> None:
        if not 0 <= self.background <= 255:
            raise DemurError(f"{option('background')} must be from 0 to 255.")
        if not all(value > 0 for value in (self.scale, *self.std)):
            raise DemurError(f"{option('scale')} and {option('std')} must be positive.")
        lengths = (1, self.channels)
        if len(self.mean) not in lengths or len(self.std) not in lengths:
            raise DemurError(
                f"{option('mean')} and {option('std')} take one value, or one for each channel."
            )

    @property
    def channels(self) -> int:
        """The number of channels in one frame."""
        return 1 if self.colour == "grey" else 3

    @property
    def geometry(self) -> dict[str, Any]:
        """The fields that decide the pixels. The others only scale them, inside the graph."""
        scaling = ("colour", "scale", "mean", "std")
        return {name: value for name, value in vars(self).items() if name not in scaling}

    @property
    def tiny(self) -> bool:
        """Whether the input has so few pixels that pictures of two things can look the same."""
        return self.height * self.width <= _TINY_PIXELS

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        """The height, width and channels of one frame."""
        return self.height, self.width, self.channels

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, width and channels of one input, with all of its frames."""
        return self.height, self.width, self.channels * self.frames

    @property
    def affine(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The gain and the offset that take a pixel to the network's input."""
        mean = self._for_all_frames(self.mean)
        std = self._for_all_frames(self.std)
        return self.scale / std, -mean / std

    def with_covering_crop(self) -> "Preprocessing":
        """Return these settings, with a plain `crop` keeping all that its shape allows.

        Without a `resize_box`, a crop that is not square zooms in until the picture's shorter side
        spans the crop's longer one. Bundles that were calibrated so must go on doing that.
        """
        if self.fit != "crop" or self._resizes_first or self.height == self.width:
            return self
        return replace(self, resize_box=(self.height, self.width))

    def pixels(self, source: Frames) -> Pixels:
        """Return one input of the network, from as many images as it takes at once.

        Raises:
            DemurError: An image cannot be read, or there are too many or too few.
        """
        frames = frames_of(source)
        if len(frames) != self.frames:
            raise frame_count_error(self.frames, len(frames))
        return stack_frames([self.frame(frame) for frame in frames])

    def frame(self, source: ImageLike) -> Pixels:
        """Return one image as [height, width, channels], in the network's size and colours.

        Raises:
            DemurError: The image cannot be read.
        """
        if isinstance(source, np.ndarray) and source.dtype == np.uint8 and not self._resizes_first:
            pixels = source[..., None] if source.ndim == 2 else source
            if pixels.shape == (self.height, self.width, self.channels):
                return np.array(pixels, order="C")  # A copy, since a camera may reuse its buffer.

        image, extent = self._decode(source)
        mode = "L" if self.colour == "grey" else "RGB"
        # Colours are dropped before resizing and added after it, so that it has the least to do.
        if mode == "L" and image.mode != "L":
            image = image.convert("L")
        if image.size != (self.width, self.height) or self._resizes_first:
            if extent is None:
                extent = Extent(image.width, image.height)
            image = self._geometry.apply(image, extent)
        if image.mode != mode:
            image = image.convert(mode)
        return np.frombuffer(image.tobytes(), np.uint8).reshape(self.height, self.width, -1)

    def picture(self, source: ImageLike) -> Image.Image:
        """Return one image as a person would see it, before it is fitted.

        Raises:
            DemurError: The image cannot be read.
        """
        image, _ = self._decode(source)
        return image

    def decoding_memory(self, image: EncodedImage) -> int:
        """Return the bytes that `frame` needs for a file. Open the file again to decode it."""
        self._reduce(image)
        return image.memory

    def _reduce(self, image: EncodedImage) -> Extent | None:
        if not self.reduced_decoding or image.pixels <= self.unreduced_pixels:
            return None
        return image.reduce(math.ceil(self.oversampling * self._geometry.shorter_side))

    def _decode(self, source: ImageLike) -> tuple[Image.Image, Extent | None]:
        """Return the picture, and its extent if it was decoded at a reduced size."""
        opened = open_source(source)
        extent = self._reduce(opened) if isinstance(opened, EncodedImage) else None
        try:
            # The stored image gets no name here, so that `as_seen` can free it early.
            image = as_seen(stored(opened), self.background)
        except (OSError, ValueError, TypeError, struct.error) as error:
            raise damaged(error) from error
        return image, extent

    def _for_all_frames(self, values: tuple[float, ...]) -> NDArray[np.float64]:
        """Repeat the channels' values for each frame. A single value already serves them all."""
        repeats = self.frames if len(values) > 1 else 1
        return np.tile(values, repeats)

    @property
    def _resizes_first(self) -> bool:
        """Whether even a picture that has the network's size is resized and cut."""
        return self.resize is not None or self.resize_box is not None

    @property
    def _geometry(self) -> Geometry:
        return Geometry(
            self.height,
            self.width,
            self.fit,
            self.resize,
            self.resize_box,
            self.crop_rounds_down,
            self.interpolation,
            self.background,
            self.padding,
        )


def stack_frames(frames: Sequence[Pixels]) -> Pixels:
    """Join the frames of one input along their channels."""
    if len(frames) == 1:
        return frames[0]
    return np.concatenate(frames, axis=2)


def frame_count_error(wanted: int, given: int) -> DemurError:
    """Return the error for an input that has too many or too few images."""
    images = "one image" if wanted == 1 else f"{wanted} frames"
    return UnprocessableError(
        f"This model takes {images} for each answer, not {given}.", "wrong_frames"
    )


def _check_choice(keyword: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise DemurError(f"{option(keyword)} is one of {choices}.")
