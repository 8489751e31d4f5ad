"""Correct the ways in which Pillow misreads a TIFF."""

from contextlib import suppress

from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT, TiffImageFile

from demur.errors import UnprocessableError

_SUBFILE_TYPE_TAG = 254
_REDUCED_RESOLUTION = 1
_SIGNED_INTEGER = 2
_NATIVE_RAW_MODES = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}


def prepare(image: TiffImageFile) -> None:
    """Set an opened TIFF to decode its main picture, with the right depth and byte order.

    Raises:
        UnprocessableError: The levels are signed bytes, so it is unknown which is white.
    """
    if image.tag_v2.get(_SUBFILE_TYPE_TAG) == _REDUCED_RESOLUTION:
        with suppress(EOFError):  # A camera's raw file has only this preview to offer.
            image.seek(1)
    depth = image.tag_v2.get(BITSPERSAMPLE, (1,))[0]
    if depth == 8 and _SIGNED_INTEGER in image.tag_v2.get(SAMPLEFORMAT, ()):
        raise ambiguous_levels("are signed")

    byte_order = "B" if image.tag_v2.prefix == b"MM" else "L"
    for index, tile in enumerate(image.tile):
        assert isinstance(tile.args, tuple)
        raw_mode, *other_args = tile.args
        if tile.codec_name == "libtiff":  # It has already swapped the bytes.
            raw_mode = _NATIVE_RAW_MODES.get(raw_mode, raw_mode)
        elif depth == 16 and len(raw_mode) == 1:  # One plane, which Pillow takes for 8 bits.
            raw_mode += f";16{byte_order}"
        image.tile[index] = tile._replace(args=(raw_mode, *other_args))


def ambiguous_levels(description: str) -> UnprocessableError:
    """Return the error for an image whose white is unknown.

    Args:
        description: The end of a sentence that begins "The image's values".
    """
    return UnprocessableError(
        f"The image's values {description}, and its type does not say which is white: save it "
        "with 8 or 16 unsigned bits a channel.",
        "ambiguous_levels",
    )
