"""Blank frames, which can be close to the average of everything, where no distance finds them."""

from torch import Tensor

BLANK_SCORE = 1000.0
"""What a score adds for a blank frame. Nothing else comes near half of it."""


def contrast(thumbnails: Tensor) -> Tensor:
    """Return the range of the liveliest channel of each thumbnail [B, channels, cells]."""
    return (thumbnails.amax(2) - thumbnails.amin(2)).amax(1)


def least_contrast(thumbnails: Tensor) -> Tensor:
    """Return the contrast below which an image is blank, beside these familiar ones."""
    return contrast(thumbnails).quantile(0.005) / 2


def with_blanks(scores: Tensor, thumbnails: Tensor, least: Tensor) -> Tensor:
    """Raise the scores of the images that are blank."""
    return scores.add(contrast(thumbnails) < least, alpha=BLANK_SCORE)
