"""One member of a set of images."""

from dataclasses import dataclass
from pathlib import Path

from demur.images.preprocessing import Pixels


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    name: str
    source: Path | Pixels
    label: str | None = None
    group: str | None = None
    """Images of one group (a camera burst, one part) are not independent of each other."""
