"""Decode a large JPEG at a fraction of its size, without moving the picture."""

from typing import NamedTuple

from PIL import Image, ImageFile

from demur.images.appearance import orientation

_FEWEST_PIXELS = 2_100_000
"""Smaller photos decode quickly enough as they are."""
_MARGIN = 3
"""How many decoded pixels there are at least, along each side, for one that the network gets."""

_T = Image.Transpose
_SIDEWAYS = (_T.TRANSPOSE, _T.TRANSVERSE, _T.ROTATE_90, _T.ROTATE_270)
# The turns that bring the stored picture's right or bottom edge to the left, and to the top.
_ENDS_LEFT = (_T.FLIP_LEFT_RIGHT, _T.ROTATE_180, _T.TRANSVERSE, _T.ROTATE_270)
_ENDS_ON_TOP = (_T.FLIP_TOP_BOTTOM, _T.ROTATE_180, _T.TRANSVERSE, _T.ROTATE_90)

Box = tuple[float, float, float, float]


class Extent(NamedTuple):
    """An upright picture's full size, and where it lies among its decoded pixels."""

    width: int
    height: int
    factor: int = 1
    left: float = 0
    top: float = 0

    def decoded(self, left: float, top: float, right: float, bottom: float) -> Box:
        """A box of the full picture, in decoded pixels."""
        _, _, factor, x, y = self
        return x + left / factor, y + top / factor, x + right / factor, y + bottom / factor


def drafted(jpeg: ImageFile.ImageFile, shorter_side: int) -> Extent | None:
    """The decoder rounds sizes up, so its last row and column may lie partly off the picture."""
    (width, height), side = jpeg.size, _MARGIN * shorter_side
    if width * height <= _FEWEST_PIXELS or not (draft := jpeg.draft(None, (side, side))):
        return None
    _, _, right, bottom = draft[1]
    factor, turn = round(width / right), orientation(jpeg)
    spare = jpeg.width - right, jpeg.height - bottom
    if turn in _SIDEWAYS:
        width, height, spare = height, width, spare[::-1]
    left, top = spare[0] * (turn in _ENDS_LEFT), spare[1] * (turn in _ENDS_ON_TOP)
    return Extent(width, height, factor, left, top)
