"""Decode a large JPEG at a fraction of its size, without moving the picture."""

from typing import NamedTuple

from PIL import ImageFile
from PIL.Image import Transpose

from demur.images.appearance import orientation

_SWAPS_SIDES = (
    Transpose.TRANSPOSE,
    Transpose.TRANSVERSE,
    Transpose.ROTATE_90,
    Transpose.ROTATE_270,
)
# The transpositions that bring the stored picture's right or bottom edge to the left.
_ENDS_ON_LEFT = (
    Transpose.FLIP_LEFT_RIGHT,
    Transpose.ROTATE_180,
    Transpose.TRANSVERSE,
    Transpose.ROTATE_270,
)
# Those that bring one of these edges to the top.
_ENDS_ON_TOP = (
    Transpose.FLIP_TOP_BOTTOM,
    Transpose.ROTATE_180,
    Transpose.TRANSVERSE,
    Transpose.ROTATE_90,
)

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as Pillow takes them."""


class Extent(NamedTuple):
    """An upright picture's full size, and where it lies among its decoded pixels."""

    width: int
    height: int
    factor: int = 1
    """How many pixels of the full picture one decoded pixel spans, along each side."""
    left: float = 0
    top: float = 0

    def decoded_box(self, left: float, top: float, right: float, bottom: float) -> Box:
        """Convert a box of the full picture to decoded pixels."""
        return (
            self.left + left / self.factor,
            self.top + top / self.factor,
            self.left + right / self.factor,
            self.top + bottom / self.factor,
        )


def reduce_jpeg(jpeg: ImageFile.ImageFile, least_side: int) -> Extent | None:
    """Set a JPEG to be decoded at the smallest size that leaves both sides `least_side` long.

    Returns:
        Where the picture will lie among the decoded pixels, or None if nothing changes.
    """
    full_width, full_height = jpeg.size
    draft = jpeg.draft(None, (least_side, least_side))
    if draft is None:
        return None

    _, (_, _, right, bottom) = draft
    factor = round(full_width / right)
    if factor == 1:
        return None
    # The decoder rounds sizes up, so its last column and row may lie partly off the picture.
    column_overhang = jpeg.width - right
    row_overhang = jpeg.height - bottom

    transpose = orientation(jpeg)
    if transpose in _SWAPS_SIDES:
        extent = Extent(full_height, full_width, factor, left=row_overhang, top=column_overhang)
    else:
        extent = Extent(full_width, full_height, factor, left=column_overhang, top=row_overhang)
    # An overhang shifts the picture only if it comes before it, once the picture is upright.
    if transpose not in _ENDS_ON_LEFT:
        extent = extent._replace(left=0)
    if transpose not in _ENDS_ON_TOP:
        extent = extent._replace(top=0)
    return extent
