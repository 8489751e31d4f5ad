"""Stored pixels to the picture that a person would see: upright, opaque, 8-bit sRGB or grey."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms

from demur.images.formats.tiff import ambiguous_levels

_UPRIGHT = {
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
    """In mode L or RGB, with the grey level `background` behind transparency.

    Each step rebinds `image`, so that no more than two copies of a large one exist at once.
    """
    if image.mode in ("L", "RGB") and not image.info:
        return image
    turn, profile = orientation(image), image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    plain, opacity = "L" if image.mode in _GREY_MODES else "RGB", None
    if image.has_transparency_data:
        image = image.convert(f"{plain}A")
        opacity = image.getchannel("A")
    if image.mode not in (plain, "CMYK"):
        image = image.convert(plain)
    usable = isinstance(profile, bytes) and len(profile) <= _MAX_PROFILE_BYTES
    if usable and (transform := _transform_to_srgb(profile, image.mode)):
        image = transform.apply(image)
    elif image.mode == "CMYK":
        image = image.convert(plain)
    if opacity is not None:
        opacity = ImageChops.invert(opacity)
        image.paste((background,) * len(image.mode), mask=opacity)
    return image if turn is None else image.transpose(turn)


def orientation(image: Image.Image) -> Image.Transpose | None:
    """From EXIF alone. Pillow would fall back on XMP, where a stale copy may be left."""
    with suppress(Exception):  # Broken metadata must not reject good pixels.
        exif = image.getexif() if "Raw profile type exif" in image.info else Image.Exif()
        if "exif" in image.info:
            exif.load(image.info["exif"])
        return _UPRIGHT.get(exif.get(ExifTags.Base.Orientation, 1))
    return None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Rescale deep greys, which Pillow's own conversion would clip to white."""
    levels, tags = np.asarray(image), getattr(image, "tag_v2", {})
    twelve_bit = tags.get(ExifTags.Base.BitsPerSample) == (12,)
    white = 1 if image.mode == "F" else 4095 if twelve_bit else 65535
    brightest = levels.max()
    # Signed and 32-bit integers are as often 8-bit levels, widened.
    if not (levels.min() >= 0 and brightest <= white) or (
        image.mode == "I" and 0 < brightest < 256
    ):
        raise ambiguous_levels(f"run from {levels.min():g} to {brightest:g}")
    scaled = np.empty(levels.shape, np.uint8)
    for row, values in enumerate(levels):  # All at once would take eight more bytes a pixel.
        scaled[row] = values * (255 / white) + 0.5
    inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    grey = Image.fromarray(~scaled if inverted else scaled)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


@lru_cache(maxsize=32)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is broken, or that changes nothing. Its name does not tell."""
    with suppress(OSError, ValueError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        colours = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).transpose(1, 2, 0) * 51
        chart = Image.fromarray(colours).convert(mode)
        change = ImageChops.difference(transform.apply(chart), chart.convert("RGB"))
        if np.asarray(change).max() > 1:
            return transform
    return None
