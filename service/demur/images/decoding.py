"""Decode the bytes of an image file to its stored pixels, within the stated limits."""

import io
import traceback

import pillow_heif
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from demur.errors import DemurError, TooLargeError, UnprocessableError, UnsupportedImageError
from demur.images.formats import jpeg, png, tiff
from demur.images.formats.truncation import refusing_truncated_images
from demur.images.reduction import Extent, reduce_jpeg

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535

# The most that decoding and `as_seen` hold at once, for the costliest kind of file in each format.
_BYTES_PER_PIXEL = {
    "PNG": 10,
    "JPEG": 12,
    "WEBP": 17,
    "AVIF": 20,
    "HEIF": 20,
    "TIFF": 13,
    "BMP": 10,
    "GIF": 11,
}
FORMATS = tuple(_BYTES_PER_PIXEL)

pillow_heif.register_heif_opener()


def format_of(data: bytes) -> str | None:
    """Return the supported format that a file's first bytes announce, if there is one."""
    Image.init()
    prefix = data[:16]
    for name in FORMATS:
        _, accepts = Image.OPEN[name]
        if accepts is not None and accepts(prefix):
            return name
    return None


class EncodedImage:
    """An image file with only its header read, so that an oversized one costs nothing.

    Attributes:
        pixels: How many pixels the image has at its full size.

    Raises:
        DemurError: The file is empty, is not an image, has a damaged header, or is too large.
    """

    def __init__(self, data: bytes) -> None:
        if not data:
            raise DemurError("The image is empty: send the bytes of an image file.", "empty_image")
        self._data = data
        try:
            self._header = _read_header(data)
        except UnprocessableError:
            stripped = png.without_metadata(data)
            if stripped is None:
                raise
            self._header = _read_header(stripped)
        self.pixels = self._header.width * self._header.height
        # An MPO file is a JPEG with further pictures after it.
        self._format = "JPEG" if self._header.format == "MPO" else str(self._header.format)

    @property
    def memory(self) -> int:
        """The bytes of memory that it takes to make a network's input, after any `reduce`."""
        decoded_pixels = self._header.width * self._header.height
        memory = decoded_pixels * _BYTES_PER_PIXEL[self._format]
        if decoded_pixels < self.pixels:
            memory += jpeg.irreducible_memory(self._header, self._data, self.pixels)
        return memory

    def reduce(self, least_side: int) -> Extent | None:
        """Have a JPEG decoded at the smallest size that leaves both sides `least_side` long.

        Returns:
            Where the picture will lie among the decoded pixels, or None if nothing changes.
        """
        if self._format != "JPEG":
            return None
        return reduce_jpeg(self._header, least_side)

    @refusing_truncated_images()
    def decoded(self) -> Image.Image:
        """Decode and return the first frame.

        Call this only once: the image is handed over, so that the caller can free it early.

        Raises:
            UnprocessableError: The file is damaged or cut off.
        """
        image = self._header
        del self._header
        try:
            self._load(image)
        except Exception as error:  # Pillow's decoders raise many types on bad data.
            # The half-decoded image must outlive neither this error nor the start of another try.
            del image
            traceback.clear_frames(error.__traceback__)
            stripped = png.without_metadata(self._data)
            if stripped is None:
                raise damaged(error) from error
        else:
            return image
        return EncodedImage(stripped).decoded()

    def _load(self, image: ImageFile.ImageFile) -> None:
        if self._format == "JPEG":
            jpeg.load(image, self._data)
        elif self._format == "PNG":
            png.load(image, self._data)
        else:
            image.load()


def damaged(cause: object) -> UnprocessableError:
    """Return the error for an image that `cause` kept from being decoded."""
    return UnprocessableError(
        f"The image is damaged or cut off ({cause}): send the whole file.", "damaged_image"
    )


@refusing_truncated_images()
def _read_header(data: bytes) -> ImageFile.ImageFile:
    """Open a file without decoding its pixels, and check its size."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if isinstance(image, TiffImageFile):
            tiff.prepare(image)
    except DemurError:
        raise
    except UnidentifiedImageError as error:
        raise _unidentified(data) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _too_many_pixels() from error
    except Exception as error:
        raise damaged(error) from error
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise _too_many_pixels()
    return image


def _unidentified(data: bytes) -> DemurError:
    """Return the error for bytes that Pillow could not open in any of the formats."""
    announced = format_of(data)
    if announced is not None:
        return UnprocessableError(
            f"The file is damaged, cut off, or a rare kind of {announced}: send all of it, or save "
            "it again with 8 bits a channel.",
            "damaged_image",
        )
    return UnsupportedImageError(
        f"These bytes are not an image in a supported format ({', '.join(FORMATS)}); "
        f"they begin with {data[:24]!r}. With curl, use --data-binary @FILE or -F file=@FILE. "
        "Base64 goes in JSON.",
        "not_an_image",
    )


def _too_many_pixels() -> TooLargeError:
    return TooLargeError(
        f"The image has more than {MAX_PIXELS:,} pixels, or a side over {MAX_SIDE:,}: "
        "shrink it first.",
        "too_many_pixels",
    )
