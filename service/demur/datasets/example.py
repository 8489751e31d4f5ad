"""One member of a set of images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.images.preprocessing import Pixels

# Formats that the decoder refuses are listed too, so that such files are reported, not overlooked.
IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in (
        *("png", "apng", "jpg", "jpeg", "jpe", "jfif", "mpo", "webp", "avif", "tif", "tiff"),
        *("bmp", "gif", "heic", "heif", "hif", "jxl", "jp2", "ppm", "pgm"),
    )
)


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    name: str
    source: Path | Pixels | tuple[Path | Pixels, ...]
    label: str | None = None
    group: str | None = None
    """Images of one group (a camera burst, one part) are not independent of each other."""
    target: Path | NDArray[np.float32] | None = None
    """For regression: the right output, or the file that holds it."""
    missing_mark: str | None = None
    """What stood for no label, such as NA. It is the label after all if a class has that name."""
    doubt: str | None = None
    """Why the label may be no class. It matters only where the classes are named after labels."""

    @property
    def files(self) -> tuple[Path, ...]:
        """Empty for an image that is held in memory."""
        frames = self.source if isinstance(self.source, tuple) else (self.source,)
        return tuple(frame for frame in frames if isinstance(frame, Path))
