"""List the image files below a folder."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from demur.datasets.example import IMAGE_SUFFIXES
from demur.errors import DataError
from demur.images.decoding import format_of

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
# Some sets have such a file for each image, and opening them all would be slow.
_ANNOTATION_SUFFIXES = (".txt", ".xml", ".json", ".csv", ".md", ".npy", ".flo", ".mat")
_RESOURCE_FORK = "._"
"""macOS keeps a file's attributes under its name with this prefix. That is no image."""
_SIGNATURE_BYTES = 16

log = logging.getLogger("demur")


class Listing(NamedTuple):
    """The images below a folder, sorted."""

    visible: list[Path]
    hidden: list[Path]
    """Such as a desktop's thumbnails and a notebook's checkpoints."""


def walk(folder: Path) -> Listing:
    """Return the images at any depth.

    Raises:
        DataError: A folder cannot be listed.
    """
    visible = []
    hidden: list[Path] = []
    for parent, subfolders, names in os.walk(folder, onerror=_refuse_listing, followlinks=True):
        for name in filter(is_hidden, subfolders + names):
            hidden += _hidden_images(Path(parent, name))
        subfolders[:] = [name for name in subfolders if _should_enter(Path(parent, name))]
        for name in names:
            path = Path(parent, name)
            if not is_hidden(name) and _is_image(path):
                visible.append(path)
    return Listing(sorted(visible), sorted(hidden))


def image_files(folder: Path) -> list[Path]:
    """Return every image at any depth, sorted, and log how many hidden ones are passed over.

    Raises:
        DataError: A folder cannot be listed.
    """
    visible, hidden = walk(folder)
    if hidden:
        log.warning("Passed over %d hidden images, such as %s.", len(hidden), hidden[0])
    return visible


def entries(folder: Path) -> list[Path]:
    """Return the files and folders in a folder that are not hidden, sorted."""
    return sorted(path for path in folder.glob("*") if not is_hidden(path.name))


def is_hidden(name: str) -> bool:
    """Return whether a desktop or an office program keeps a file or folder of this name."""
    return name.startswith((".", "~$")) or name in _SYSTEM_FOLDERS


def has_image_suffix(name: str) -> bool:
    """Return whether a name or a path ends as an image file's does."""
    _, dot, extension = name.rpartition(".")
    return dot + extension.lower() in IMAGE_SUFFIXES


def _refuse_listing(error: OSError) -> None:
    raise DataError(f"Cannot list {error.filename}: {error.strerror}.") from error


def _should_enter(folder: Path) -> bool:
    if is_hidden(folder.name):
        return False
    if not folder.is_symlink():
        return True
    # A link to a folder on the way here would list its images again and again.
    target = folder.resolve()
    return not any(above.resolve().is_relative_to(target) for above in folder.absolute().parents)


def _hidden_images(path: Path) -> list[Path]:
    files = [file for file in (path, *path.rglob("*")) if has_image_suffix(file.name)]
    return [file for file in files if not file.name.startswith(_RESOURCE_FORK)]


def _is_image(path: Path) -> bool:
    if has_image_suffix(path.name):
        return True
    if path.suffix.lower() in _ANNOTATION_SUFFIXES or not path.is_file():
        return False
    # Downloads often lose their suffix, or gain another.
    try:
        with path.open("rb") as file:
            return format_of(file.read(_SIGNATURE_BYTES)) is not None
    except OSError:
        return False
