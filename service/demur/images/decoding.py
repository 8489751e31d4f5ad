"""Bytes to the picture that a person would see: upright, opaque, 8-bit sRGB or grey."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from demur.errors import DemurError, TooLargeError, UnprocessableError, UnsupportedImageError

FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
MAX_PIXELS = 80_000_000

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(data: bytes) -> Image.Image:
    """Read the header only, so that an oversized image is refused before it costs anything."""
    if not data:
        raise DemurError("The image is empty: send the bytes of an image file.", "empty_image")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise UnsupportedImageError(
            f"These bytes are not an image in a supported format ({', '.join(FORMATS)}); "
            f"they begin with {data[:24]!r}. With curl, use --data-binary @FILE or -F file=@FILE.",
            "not_an_image",
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels() from None
    except Exception as error:
        raise _damaged(error) from None
    if image.width * image.height > MAX_PIXELS:
        raise _too_many_pixels()
    return image


def as_seen(image: Image.Image, background: int) -> Image.Image:
    """Decode an image to mode L or RGB, with the grey level `background` behind transparency."""
    try:
        image.load()
    except Exception as error:  # Pillow's decoders raise many types on bad data.
        raise _damaged(error) from None
    if image.mode in ("L", "RGB") and not image.info:
        return image
    turn = _orientation(image)
    profile = image.info.get("icc_profile")
    image = _eight_bit(image)
    opacity = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        opacity = image.getchannel("A")
    image = _srgb(image, profile)
    if opacity is not None:
        behind = Image.new("L", image.size, background).convert(image.mode)
        image = Image.composite(image, behind, opacity)
    return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # Broken metadata must not reject good pixels.
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Rescale deep greys, which Pillow's own conversion would clip to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (levels.min() >= 0 and levels.max() <= white):
        raise UnprocessableError(
            f"The image's values lie outside 0 to {white}, so black and white are undefined: "
            "save it with 8 or 16 unsigned bits a channel.",
            "ambiguous_levels",
        )
    grey = Image.fromarray((levels * np.float32(255 / white)).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    plain = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode not in (plain, "CMYK"):
        image = image.convert(plain)
    if isinstance(profile, bytes) and (transform := _transform_to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image.convert(plain) if image.mode == "CMYK" else image


@lru_cache(maxsize=8)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is broken, or is sRGB already."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(source).startswith("sRGB"):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def _too_many_pixels() -> TooLargeError:
    return TooLargeError(
        f"The image has more than {MAX_PIXELS:,} pixels: shrink it first.", "too_many_pixels"
    )


def _damaged(error: Exception) -> UnprocessableError:
    return UnprocessableError(
        f"The image is damaged or cut off ({error}): send the whole file.", "damaged_image"
    )
