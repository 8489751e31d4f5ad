"""A picture to the bytes that a bundle's graph reads. The graph scales and normalises them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from demur.errors import DemurError, NotFoundError, UnprocessableError
from demur.images.appearance import as_seen
from demur.images.decoding import Encoded, damaged
from demur.images.formats.truncation import refusing_truncated_images
from demur.images.reduction import Box, Extent

Pixels = NDArray[np.uint8]
"""[height, width, channels], or a stack of those."""

ImageLike = bytes | str | PathLike[str] | Image.Image | Pixels | Encoded
Frames = ImageLike | tuple[ImageLike, ...] | list[ImageLike]
"""One image, or as many as a network takes at once."""
Colour = Literal["grey", "rgb", "bgr"]
Fit = Literal["stretch", "crop", "pad"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]


@dataclass(frozen=True)
class Preprocessing:
    """The network's input is (pixel × scale − mean) / std, after fitting to height × width."""

    height: int
    width: int
    colour: Colour = "rgb"
    fit: Fit = "stretch"
    resize: int | None = None
    """Before the centre is cut out: the shorter side with `crop`, both sides with `stretch`."""
    crop_rounds_down: bool = False
    """Where the margin is odd, transformers rounds its half down, and torchvision to even."""
    interpolation: Interpolation = "bilinear"
    background: int = 255
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    frames: int = 1
    """How many images the network takes at once, one after another along the channels."""
    reduced_decoding: bool = False
    """Whether a large JPEG is decoded at a half, a quarter or an eighth of its size."""
    resize_box: tuple[int, int] | None = None
    """In place of `resize`, a height and a width that the picture covers with `crop`, fills with
    `stretch`, or lies within with `pad`, before its centre is cut out or padded."""
    padding: tuple[int, int, int] | None = None
    """The colour around a picture that `resize_box` leaves too small, if not `background`."""

    def __post_init__(self) -> None:
        choices = {"colour": Colour, "fit": Fit, "interpolation": Interpolation}
        rules = {
            f"--{name} is one of {get_args(kind)}": getattr(self, name) in get_args(kind)
            for name, kind in choices.items()
        } | {
            "--size must be positive": min(self.height, self.width) > 0,
            "--resize must be at least --size, and does not go with --fit pad": self.resize is None
            or (self.fit != "pad" and self.resize >= max(self.height, self.width)),
            "resize_box must be positive, and does not go with --resize": self.resize_box is None
            or (self.resize is None and min(self.resize_box) > 0),
            "--frames is 1 or 2": self.frames in (1, 2),
            "--background must be from 0 to 255": 0 <= self.background <= 255,
            "--scale and --std must be positive": min(self.scale, *self.std) > 0,
            "--mean and --std take one value, or one for each channel": (
                {len(self.mean), len(self.std)} <= {1, self.channels}
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise DemurError(f"{rule}.")

    @property
    def channels(self) -> int:
        """Of one frame."""
        return 1 if self.colour == "grey" else 3

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels * self.frames

    @property
    def affine(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The gain and the offset that take a pixel to the network's input."""
        mean, std = (np.tile(x, self.frames if len(x) > 1 else 1) for x in (self.mean, self.std))
        return self.scale / std, -mean / std

    def with_covering_crop(self) -> "Preprocessing":
        """The same, with a plain `crop` keeping as much of the picture as its shape allows.

        Without a `resize_box`, a crop that is not square zooms in until the picture's shorter side
        spans the crop's longer one. Bundles that were calibrated so must go on doing that.
        """
        if self.fit != "crop" or self._resizes_first or self.height == self.width:
            return self
        return replace(self, resize_box=(self.height, self.width))

    def pixels(self, source: Frames) -> Pixels:
        frames = frames_of(source)
        if len(frames) != self.frames:
            raise wrong_frame_count(self.frames, len(frames))
        return stacked([self.frame(frame) for frame in frames])

    def frame(self, source: ImageLike) -> Pixels:
        if isinstance(source, np.ndarray) and source.dtype == np.uint8 and not self._resizes_first:
            pixels = source[..., None] if source.ndim == 2 else source
            if pixels.shape == (self.height, self.width, self.channels):
                return np.array(pixels, order="C")  # A copy, since a camera may reuse its buffer.
        image, extent = self._seen(source)
        if self.colour == "grey" and image.mode != "L":
            image = image.convert("L")
        if image.size != (self.width, self.height) or self._resizes_first:
            image = self._fitted(image, extent or Extent(*image.size))
        if self.colour != "grey" and image.mode != "RGB":
            image = image.convert("RGB")
        return np.frombuffer(image.tobytes(), np.uint8).reshape(self.height, self.width, -1)

    def picture(self, source: ImageLike) -> Image.Image:
        """The source as a person would see it, before it is fitted."""
        return self._seen(source)[0]

    def _seen(self, source: ImageLike) -> tuple[Image.Image, Extent | None]:
        source, extent = _opened(source), None
        if self.reduced_decoding and isinstance(source, Encoded):
            extent = source.reduce(self._shorter_side)
        try:
            return as_seen(stored(source), self.background), extent
        except (OSError, ValueError, TypeError, struct.error) as error:
            raise damaged(error) from None

    @property
    def _resizes_first(self) -> bool:
        return self.resize is not None or self.resize_box is not None

    @property
    def _shorter_side(self) -> int:
        return self.resize or max(self.resize_box or (self.height, self.width))

    def _fitted(self, image: Image.Image, extent: Extent) -> Image.Image:
        size, resample = (self.width, self.height), Image.Resampling[self.interpolation.upper()]
        if self.resize_box is not None:
            return self._fitted_to_box(image, extent, self.resize_box)
        if self.fit == "crop" or self.resize:
            return image.resize(size, resample, extent.decoded(*self._centre(extent)))
        whole = extent.decoded(0, 0, extent.width, extent.height)
        if self.fit == "pad":
            zoom = min(self.width / extent.width, self.height / extent.height)
            inner = max(1, round(extent.width * zoom)), max(1, round(extent.height * zoom))
            fill = f"rgb({self.background}, {self.background}, {self.background})"
            return ImageOps.pad(image.resize(inner, resample, whole), size, color=fill)
        return image.resize(size, resample, whole)

    def _fitted_to_box(
        self, image: Image.Image, extent: Extent, box: tuple[int, int]
    ) -> Image.Image:
        height, width = box
        if self.fit != "stretch":
            ratios = (extent.height / height, extent.width / width)
            ratio = min(ratios) if self.fit == "crop" else max(ratios)
            height = max(1, round(extent.height / ratio))
            width = max(1, round(extent.width / ratio))
        kept = (min(width, self.width), min(height, self.height))
        left, right = self._span(extent.width, width, kept[0])
        top, bottom = self._span(extent.height, height, kept[1])
        resample = Image.Resampling[self.interpolation.upper()]
        centre = image.resize(kept, resample, extent.decoded(left, top, right, bottom))
        if kept == (self.width, self.height):
            return centre
        canvas = Image.new("RGB", (self.width, self.height), self.padding or (self.background,) * 3)
        canvas.paste(centre, ((self.width - kept[0]) // 2, (self.height - kept[1]) // 2))
        return canvas.convert("L") if self.colour == "grey" else canvas

    def _span(self, length: int, resized: int, kept: int) -> tuple[float, float]:
        """Where the middle `kept` of `resized` pixels lie along a side of `length`."""
        start = (resized - kept) // 2 if self.crop_rounds_down else round((resized - kept) / 2)
        return start * length / resized, (start + kept) * length / resized

    def _centre(self, extent: Extent) -> Box:
        """What torchvision's Resize and CenterCrop would keep, in the source's coordinates.

        Resizing only this box bounds the cost of a very thin image.
        """
        shorter, target = min(extent.width, extent.height), self._shorter_side

        def span(length: int, kept: int) -> tuple[float, float]:
            resized = length * target // shorter if self.fit == "crop" else target
            return self._span(length, resized, kept)

        left, right = span(extent.width, self.width)
        top, bottom = span(extent.height, self.height)
        return left, top, right, bottom


def frames_of(source: Frames) -> Sequence[ImageLike]:
    return source if isinstance(source, tuple | list) else (source,)


def check_several(images: object) -> None:
    """One image can often be iterated too, as its letters or its rows."""
    rows = isinstance(images, np.ndarray) and is_image_shape(images.shape)
    if rows or isinstance(images, str | bytes | bytearray | PathLike | Image.Image):
        raise DemurError("This takes several images, and was given one: put it in a list.")


def stacked(frames: Sequence[Pixels]) -> Pixels:
    return frames[0] if len(frames) == 1 else np.concatenate(frames, 2)


def wrong_frame_count(wanted: int, given: int) -> DemurError:
    unit = "one image" if wanted == 1 else f"{wanted} frames"
    return UnprocessableError(
        f"This model takes {unit} for each answer, not {given}.", "wrong_frames"
    )


def read_file(path: str | PathLike[str]) -> bytes:
    try:
        return (path if isinstance(path, Path) else Path(path)).read_bytes()
    except OSError as error:
        raise NotFoundError(f"Cannot read {path}: {error.strerror}.", "unreadable_file") from None
    except ValueError:
        raise NotFoundError(f"{path!r:.60} is not a path.", "unreadable_file") from None


def _opened(source: ImageLike) -> Encoded | Image.Image | Pixels:
    if isinstance(source, (bytes, bytearray, memoryview)):
        return Encoded(bytes(source))
    return Encoded(read_file(source)) if isinstance(source, str | PathLike) else source


def stored(source: ImageLike) -> Image.Image:
    if isinstance(source := _opened(source), Encoded):
        return source.decoded()
    if isinstance(source, Image.Image):
        with refusing_truncated_images():
            source.load()
        return source
    kind, source = type(source).__name__, np.asarray(source)
    if not is_image_shape(source.shape) or source.dtype != np.uint8:
        found = f"{source.dtype}, shaped {source.shape}" if source.ndim else f"of type {kind}"
        raise DemurError(
            "An image is a path, a file's bytes, a Pillow image, or a uint8 array shaped HW or "
            f"HWC; this is {found}.",
            "not_an_image",
        )
    return Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)


def is_image_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and 0 not in shape and shape[2:] in ((), (1,), (3,), (4,))
