"""Sets kept as folders of image files."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from demur.datasets.example import IMAGE_SUFFIXES, Example
from demur.datasets.label_files import Reader, checked_against, label_files, labelled_by
from demur.datasets.labels import as_label, some
from demur.datasets.masks import PHOTO_FOLDER, refuse_masks
from demur.datasets.patterns import is_excluded
from demur.datasets.split_names import split_named, splits_among
from demur.errors import DataError
from demur.images.decoding import format_of

_DATE = re.compile(r"(19|20)\d\d([-_.]?\d\d){0,2}")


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


def read_folder(folder: Path, read_table: Reader, exclude: Sequence[str]) -> list[Example]:
    """A folder of class folders, or a flat folder, whose labels may be in a table inside it."""
    if idx := sorted(folder.glob("*idx3*")):
        raise DataError(f"{folder} holds IDX files: name the images file, such as {idx[-1]}.")
    files = [file for file in image_files(folder) if not is_excluded(file, folder, exclude)]
    if not files:
        return []
    top = _top(folder, files)
    places = {file: file.relative_to(top).parts for file in files}
    classes = {place[0] for place in places.values() if len(place) > 1}
    splits = splits_among(classes)
    if splits:
        raise DataError(
            f"{top} holds splits ({', '.join(splits)}), not classes: name one of them, or "
            "repeat the option for several."
        )
    refuse_masks(folder, files)
    tables = label_files(folder, files, exclude)
    if top != folder:
        tables += label_files(top, files, exclude)
    if not classes:
        examples = [Example(str(file), file) for file in files]
        return labelled_by(tables, examples, read_table) if tables else examples
    loose = [file.name for file, place in places.items() if len(place) == 1]
    if loose:
        instead = f", or give {tables[0]} instead of the folder" if tables else ""
        raise DataError(
            f"{top} holds both class folders and {len(loose)} images outside them, such as "
            f"{loose[0]}: move those into a class folder or out of the set{instead}."
        )
    doubt = _doubt_about_classes(top, places)
    examples = [
        Example(str(file), file, as_label(place[0]), doubt=doubt) for file, place in places.items()
    ]
    return checked_against(tables, examples, read_table)


def _top(folder: Path, files: list[Path]) -> Path:
    """The folder, or the images/ in it that holds all the files and so is no class."""
    inner = folder / files[0].relative_to(folder).parts[0]
    if PHOTO_FOLDER.fullmatch(inner.name) and all(inner in file.parents for file in files):
        return inner
    return folder


def _doubt_about_classes(folder: Path, places: dict[Path, tuple[str, ...]]) -> str | None:
    """Folders that all hold the same folders may be splits under names of their own."""
    if any(len(place) < 3 for place in places.values()):
        return None
    inner: dict[str, set[str]] = defaultdict(set)
    for top, below, *_ in places.values():
        inner[top].add(below)
    # A small split may lack a rare class.
    widest = max(inner.values(), key=len)
    alike = all(len(names & widest) >= max(2, len(names) / 2) for names in inner.values())
    if len(inner) < 2 or not alike:
        return None
    if all(split_named(name) or _DATE.fullmatch(name) for name in widest):
        return None
    return (
        f"The folders {some(inner)} in {folder} each hold {some(widest)}, so they may be splits, "
        "not classes. If they are, give each with a --data or --calibration of its own."
    )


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
