"""Turn stored pixels into the picture that a person would see: upright, opaque, 8-bit sRGB."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms

from demur.images.formats.tiff import ambiguous_levels

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE_IS_ZERO = 0
_MAX_PROFILE_BYTES = 2**23  # Above a printer's. Profiles are kept, so their size needs a bound.
_GREY_MODES = ("1", "L", "LA", "La")


def as_seen(image: Image.Image, background: int) -> Image.Image:
    """Return the image as a viewer shows it, in mode L or RGB.

    Args:
        image: The stored pixels, with their metadata.
        background: The grey level to put behind transparency.

    Raises:
        UnprocessableError: The image's type does not say which level is white.
        ValueError: The image lacks a part that its type needs.
    """
    if image.mode in ("L", "RGB") and not image.info:
        return image
    if image.mode in ("P", "PA") and image.palette is None:
        raise ValueError("its palette is missing")
    transpose = orientation(image)
    profile = image.info.get("icc_profile")

    # Each step rebinds `image`, so that no more than two copies of a large one exist at once.
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    mask = None
    if image.has_transparency_data:
        image = image.convert(f"{mode}A")
        mask = image.getchannel("A")
    if image.mode not in (mode, "CMYK"):
        image = image.convert(mode)
    image = _to_srgb(image, profile)
    if mask is not None:
        mask = ImageChops.invert(mask)
        image.paste((background,) * len(image.mode), mask=mask)
    if transpose is not None:
        image = image.transpose(transpose)
    return image


def orientation(image: Image.Image) -> Image.Transpose | None:
    """Return the transposition that makes the image upright, or None if it needs none.

    Only EXIF is read. Pillow would fall back on XMP, where a stale copy may be left.
    """
    with suppress(Exception):  # Broken metadata must not reject good pixels.
        exif = image.getexif() if "Raw profile type exif" in image.info else Image.Exif()
        if "exif" in image.info:
            exif.load(image.info["exif"])
        return _TRANSPOSE_BY_ORIENTATION.get(exif.get(ExifTags.Base.Orientation, 1))
    return None


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Rescale deep greys, which Pillow's own conversion would clip to white."""
    levels = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if image.mode == "F":
        white = 1
    elif tags.get(ExifTags.Base.BitsPerSample) == (12,):
        white = 4095
    else:
        white = 65535

    darkest = levels.min()
    brightest = levels.max()
    in_range = darkest >= 0 and brightest <= white
    # Signed and 32-bit integers are as often 8-bit levels, widened.
    may_be_widened = image.mode == "I" and 0 < brightest < 256
    if not in_range or may_be_widened:
        raise ambiguous_levels(f"run from {darkest:g} to {brightest:g}")

    scaled = np.empty(levels.shape, np.uint8)
    for row, values in enumerate(levels):  # All at once would take eight more bytes a pixel.
        scaled[row] = values * (255 / white) + 0.5
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        scaled = ~scaled
    grey = Image.fromarray(scaled)
    if "transparency" in image.info:
        opaque = levels != image.info["transparency"]
        grey.putalpha(Image.fromarray(opaque))
    return grey


def _to_srgb(image: Image.Image, profile: object) -> Image.Image:
    """Convert an L, RGB or CMYK image by its ICC profile. Without one, only CMYK changes."""
    if isinstance(profile, bytes) and len(profile) <= _MAX_PROFILE_BYTES:
        transform = _transform_to_srgb(profile, image.mode)
        if transform is not None:
            return transform.apply(image)
    if image.mode == "CMYK":
        return image.convert("RGB")
    return image


@lru_cache(maxsize=32)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the profile's transform, or None if the profile is broken or changes nothing."""
    with suppress(OSError, ValueError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        # A profile's name does not tell whether it is sRGB, so it is tried on a chart.
        chart = _colour_chart().convert(mode)
        change = ImageChops.difference(transform.apply(chart), chart.convert("RGB"))
        if np.asarray(change).max() > 1:
            return transform
    return None


def _colour_chart() -> Image.Image:
    """Return one row of 216 colours: each mixture of six levels of red, green and blue."""
    steps = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1)
    return Image.fromarray(steps.transpose(1, 2, 0) * 51)
