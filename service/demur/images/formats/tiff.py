"""Where Pillow misreads a TIFF."""

from contextlib import suppress

from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT, TiffImageFile

from demur.errors import UnprocessableError

_SUBFILE_TYPE, _REDUCED, _SIGNED = 254, 1, 2
_NATIVE = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}


def prepare(image: TiffImageFile) -> None:
    if image.tag_v2.get(_SUBFILE_TYPE) == _REDUCED:
        with suppress(EOFError):  # A camera's raw file has only this preview to offer.
            image.seek(1)
    depth = image.tag_v2.get(BITSPERSAMPLE, (1,))[0]
    if depth == 8 and _SIGNED in image.tag_v2.get(SAMPLEFORMAT, ()):
        raise ambiguous_levels("are signed")
    order = "B" if image.tag_v2.prefix == b"MM" else "L"
    for index, tile in enumerate(image.tile):
        assert isinstance(tile.args, tuple)
        packing, *rest = tile.args
        if tile.codec_name == "libtiff":  # It has already swapped the bytes.
            packing = _NATIVE.get(packing, packing)
        elif depth == 16 and len(packing) == 1:  # One plane, which Pillow takes for 8 bits.
            packing += f";16{order}"
        image.tile[index] = tile._replace(args=(packing, *rest))


def ambiguous_levels(what: str) -> UnprocessableError:
    return UnprocessableError(
        f"The image's values {what}, and its type does not say which is white: save it with 8 "
        "or 16 unsigned bits a channel.",
        "ambiguous_levels",
    )
