"""The forms in which a caller can give an image: a path, bytes, a Pillow image or an array."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.errors import DemurError, NotFoundError
from demur.images.decoding import EncodedImage
from demur.images.formats.truncation import refusing_truncated_images

Pixels = NDArray[np.uint8]
"""An array shaped [height, width, channels], or a stack of those."""

ImageLike = bytes | str | PathLike[str] | Image.Image | Pixels | EncodedImage
"""One image, in any of its forms."""

Frames = ImageLike | tuple[ImageLike, ...] | list[ImageLike]
"""One image, or as many as a network takes at once."""


def frames_of(source: Frames) -> Sequence[ImageLike]:
    """Return the images that make up one input of a network."""
    if isinstance(source, tuple | list):
        return source
    return (source,)


def check_several(images: object) -> None:
    """Raise a DemurError if `images` is a single image.

    One image can often be iterated too, as its letters or its rows.
    """
    is_one_array = isinstance(images, np.ndarray) and is_image_shape(images.shape)
    if is_one_array or isinstance(images, str | bytes | bytearray | PathLike | Image.Image):
        raise DemurError("This takes several images, and was given one: put it in a list.")


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Return whether an array of this shape is one image: HW, or HWC with 1, 3 or 4 channels."""
    if len(shape) < 2 or 0 in shape:
        return False
    return shape[2:] in ((), (1,), (3,), (4,))


def read_file(path: str | PathLike[str]) -> bytes:
    """Return a file's bytes.

    Raises:
        NotFoundError: The file cannot be read, or `path` cannot be a path.
    """
    try:
        # Parsing a Path again is a measurable part of reading a tiny file.
        file = path if isinstance(path, Path) else Path(path)
        return file.read_bytes()
    except OSError as error:
        raise NotFoundError(f"Cannot read {path}: {error.strerror}.", "unreadable_file") from error
    except ValueError as error:
        raise NotFoundError(f"{path!r:.60} is not a path.", "unreadable_file") from error


def open_source(source: ImageLike) -> EncodedImage | Image.Image | Pixels:
    """Read the header of a path or of a file's bytes. Return any other source as it is."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return EncodedImage(bytes(source))
    if isinstance(source, str | PathLike):
        return EncodedImage(read_file(source))
    return source


def stored(source: ImageLike) -> Image.Image:
    """Return a source's pixels as they are stored, with their metadata not yet applied.

    Raises:
        DemurError: The source is not an image, or is a file that cannot be read or decoded.
        OSError: The source is a Pillow image that fails to load.
    """
    opened = open_source(source)
    if isinstance(opened, EncodedImage):
        return opened.decoded()
    if isinstance(opened, Image.Image):
        with refusing_truncated_images():
            opened.load()
        return opened
    return _from_array(opened)


def _from_array(source: object) -> Image.Image:
    array = np.asarray(source)
    if not is_image_shape(array.shape) or array.dtype != np.uint8:
        if array.ndim == 0:
            found = f"of type {type(source).__name__}"
        else:
            found = f"{array.dtype}, shaped {array.shape}"
        raise DemurError(
            "An image is a path, a file's bytes, a Pillow image, or a uint8 array shaped HW or "
            f"HWC; this is {found}.",
            "not_an_image",
        )
    if array.shape[2:] == (1,):
        array = array[..., 0]
    return Image.fromarray(array)
