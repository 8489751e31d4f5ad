"""The bytes of an image file to its stored pixels, within the stated limits."""

import io

import pillow_heif
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from demur.errors import DemurError, TooLargeError, UnprocessableError, UnsupportedImageError
from demur.images.formats import jpeg, png, tiff
from demur.images.formats.truncation import refusing_truncated_images
from demur.images.reduction import Extent, drafted

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535

# The most that decoding and `as_seen` hold at once, for the costliest kind of file in each format.
_BYTES_A_PIXEL = {
    "PNG": 10,
    "JPEG": 12,
    "WEBP": 17,
    "AVIF": 20,
    "HEIF": 20,
    "TIFF": 13,
    "BMP": 10,
    "GIF": 11,
}
FORMATS = tuple(_BYTES_A_PIXEL)

pillow_heif.register_heif_opener()


def format_of(data: bytes) -> str | None:
    """The supported format that the first bytes announce."""
    Image.init()
    return next((f for f in FORMATS if (test := Image.OPEN[f][1]) and test(data[:16])), None)


class Encoded:
    """An image file with only its header read, so that an oversized one costs nothing."""

    def __init__(self, data: bytes) -> None:
        if not data:
            raise DemurError("The image is empty: send the bytes of an image file.", "empty_image")
        self._data = data
        try:
            self._header = _opened(data)
        except UnprocessableError as error:
            self._header = self._without_metadata(error)._header
        self.pixels = self._header.width * self._header.height
        self._format = "JPEG" if self._header.format == "MPO" else str(self._header.format)

    @property
    def memory(self) -> int:
        """The bytes that it takes to make a network's input of this."""
        return self.pixels * _BYTES_A_PIXEL[self._format]

    def reduce(self, shorter_side: int) -> Extent | None:
        """Have a large JPEG decoded with no more detail than resizing to `shorter_side` needs."""
        return drafted(self._header, shorter_side) if self._format == "JPEG" else None

    @refusing_truncated_images()
    def decoded(self) -> Image.Image:
        """The first frame. It is handed over, so that it can be freed early: call this once."""
        image = self._header
        del self._header
        try:
            if self._format == "JPEG":
                jpeg.load(image, self._data)
            elif self._format == "PNG":
                png.load(image, self._data)
            else:
                image.load()
        except Exception as error:  # Pillow's decoders raise many types on bad data.
            fault = damaged(error)
        else:
            return image
        del image
        return self._without_metadata(fault).decoded()

    def _without_metadata(self, error: DemurError) -> "Encoded":
        """Pillow refuses a PNG for a long or corrupt comment, which viewers pass over."""
        essentials = png.essentials(self._data)
        if len(essentials) == len(self._data):
            raise error
        return Encoded(essentials)


@refusing_truncated_images()
def _opened(data: bytes) -> ImageFile.ImageFile:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if isinstance(image, TiffImageFile):
            tiff.prepare(image)
    except DemurError:
        raise
    except UnidentifiedImageError:
        if name := format_of(data):
            raise UnprocessableError(
                f"The file is damaged, cut off, or a rare kind of {name}: send all of it, or save "
                "it again with 8 bits a channel.",
                "damaged_image",
            ) from None
        raise UnsupportedImageError(
            f"These bytes are not an image in a supported format ({', '.join(FORMATS)}); "
            f"they begin with {data[:24]!r}. With curl, use --data-binary @FILE or -F file=@FILE. "
            "Base64 goes in JSON.",
            "not_an_image",
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels() from None
    except Exception as error:
        raise damaged(error) from None
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise _too_many_pixels()
    return image


def _too_many_pixels() -> TooLargeError:
    return TooLargeError(
        f"The image has more than {MAX_PIXELS:,} pixels, or a side over {MAX_SIDE:,}: "
        "shrink it first.",
        "too_many_pixels",
    )


def damaged(cause: object) -> UnprocessableError:
    return UnprocessableError(
        f"The image is damaged or cut off ({cause}): send the whole file.", "damaged_image"
    )
