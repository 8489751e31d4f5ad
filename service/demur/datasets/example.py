"""One member of a set of images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.images.sources import Pixels

# Formats that the decoder refuses are listed too, so that such files are reported, not overlooked.
IMAGE_SUFFIXES = frozenset(
    {".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif", ".tif", ".tiff"}
    | {".bmp", ".gif", ".heic", ".heif", ".hif", ".jxl", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"}
    | {".dib", ".j2k", ".tga", ".pcx", ".psd", ".exr", ".svg", ".dcm", ".dicom"}
    | {".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"}
)

Target = Path | NDArray[np.float32]
"""The right output of a regression network, or the file that holds it."""


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """An image, with what is known about it."""

    name: str
    """What messages and reports call the image."""
    source: Path | Pixels | tuple[Path | Pixels, ...]
    """The image's file or pixels, or a tuple of those for a network that takes two frames."""
    label: str | None = None
    group: str | None = None
    """Images of one group (a camera burst, one part) are not independent of each other."""
    target: Target | None = None
    missing_mark: str | None = None
    """What stood for no label, such as NA. It is the label after all if a class has that name."""
    doubt: str | None = None
    """Why the label may be no class. It matters only where the classes are named after labels."""
    enclosing_folder: str | None = None
    """The one folder that held all of a set. It is the label if it names a class."""
    split: str | None = None
    """The role that a table's column of splits gives the image, such as "training"."""

    @property
    def files(self) -> tuple[Path, ...]:
        """The file of each frame. An image that is held in memory has none."""
        frames = self.source if isinstance(self.source, tuple) else (self.source,)
        return tuple(frame for frame in frames if isinstance(frame, Path))
