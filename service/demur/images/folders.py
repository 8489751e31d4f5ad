"""Sets kept as folders of image files."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from demur.errors import DataError
from demur.images.decoding import format_of
from demur.images.example import Example
from demur.images.labels import as_label
from demur.images.patterns import is_excluded

# Formats that the decoder refuses are listed too, so that such files are reported, not overlooked.
IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in (
        *("png", "apng", "jpg", "jpeg", "jpe", "jfif", "mpo", "webp", "avif", "tif", "tiff"),
        *("bmp", "gif", "heic", "heif", "hif", "jxl", "jp2", "ppm", "pgm"),
    )
)
SPLIT_FOLDERS = frozenset({"train", "val", "valid", "validation", "test"})


def image_files(folder: Path) -> list[Path]:
    """Every image at any depth, sorted, without the hidden files that desktops leave about."""
    files: list[Path] = []
    for parent, children, names in os.walk(folder, onerror=_refuse, followlinks=True):
        here = Path(parent).resolve()
        # A link to a folder above would list its images again and again.
        children[:] = [
            name
            for name in children
            if not _is_hidden(name) and not here.is_relative_to(Path(parent, name).resolve())
        ]
        paths = (Path(parent, name) for name in names if not _is_hidden(name))
        files += (path for path in paths if _is_image(path))
    return sorted(files)


def read_folder(
    folder: Path, read_table: Callable[[Path], list[Example]], exclude: Sequence[str]
) -> list[Example]:
    """A folder of class folders, or a flat folder without labels."""
    if idx := sorted(folder.glob("*idx3*")):
        raise DataError(f"{folder} holds IDX files: name the images file, such as {idx[-1]}.")
    kept = [path for path in image_files(folder) if not is_excluded(path, folder, exclude)]
    files = {path: path.relative_to(folder).parts for path in kept}
    classes = {parts[0] for parts in files.values() if len(parts) > 1}
    loose = [path.name for path, parts in files.items() if len(parts) == 1]
    if classes and {name.lower() for name in classes} <= SPLIT_FOLDERS:
        raise DataError(
            f"{folder} holds splits ({', '.join(sorted(classes))}), not classes: name one of them."
        )
    if classes and loose:
        raise DataError(
            f"{folder} holds both class folders and {len(loose)} images outside them, such as "
            f"{loose[0]}: move those into a class folder or out of the set."
        )
    return [
        Example(str(path), path, as_label(parts[0]) if classes else None)
        for path, parts in files.items()
    ]


def _refuse(error: OSError) -> None:
    raise DataError(f"Cannot list {error.filename}: {error.strerror}.")


def _is_image(path: Path) -> bool:
    if path.suffix[1:].isalpha() or not path.is_file():
        return path.suffix.lower() in IMAGE_SUFFIXES
    with suppress(OSError), path.open("rb") as file:  # Downloads often lose their suffix.
        return format_of(file.read(16)) is not None
    return False


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
