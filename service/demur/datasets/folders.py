"""Read sets that are kept as folders of image files."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from demur.datasets.example import IMAGE_SUFFIXES, Example
from demur.datasets.label_files import Reader, annotate_from, find_label_files, label_from
from demur.datasets.labels import as_label, doubt_about_foreign, quote_some
from demur.datasets.layouts import parse_split_name, splits_among
from demur.datasets.masks import PHOTO_FOLDER, refuse_masks
from demur.datasets.selection import Exclusions
from demur.errors import DataError
from demur.images.decoding import format_of
from demur.system.spelling import option

_DATE = re.compile(r"(19|20)\d\d([-_.]?\d\d){0,2}")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_SIGNATURE_BYTES = 16


def image_files(folder: Path) -> list[Path]:
    """Return every image at any depth, sorted, without the hidden files that desktops leave.

    Raises:
        DataError: A folder cannot be listed.
    """
    files = []
    for parent, subfolders, names in os.walk(folder, onerror=_refuse_listing, followlinks=True):
        subfolders[:] = [name for name in subfolders if _should_enter(Path(parent, name))]
        for name in names:
            path = Path(parent, name)
            if not _is_hidden(name) and _is_image(path):
                files.append(path)
    return sorted(files)


def read_folder(folder: Path, read_table: Reader, exclusions: Exclusions) -> list[Example]:
    """Read a folder of class folders, or a flat folder, whose labels may be in a table inside it.

    Raises:
        DataError: The folder holds splits or masks, or its labels are ambiguous.
    """
    idx_files = sorted(folder.glob("*idx3*"))
    if idx_files:
        raise DataError(f"{folder} holds IDX files: name the images file, such as {idx_files[-1]}.")
    files = [file for file in image_files(folder) if not exclusions.leaves_out(file)]
    if not files:
        return []

    root = _image_root(folder, files)
    class_folders = {file: file.relative_to(root).parts[0] for file in files if file.parent != root}
    splits = splits_among(set(class_folders.values()))
    if splits:
        raise DataError(
            f"{root} holds splits ({', '.join(splits)}), not classes: name one of them, or "
            "repeat the option for several."
        )
    refuse_masks(folder, files)

    label_files = find_label_files(folder, files, exclusions)
    if root != folder:
        label_files += find_label_files(root, files, exclusions)
    if not class_folders:
        examples = [Example(str(file), file) for file in files]
        return label_from(label_files, examples, read_table)

    _refuse_loose_images(root, files, label_files)
    layout_doubt = _doubt_about_classes(root, files)
    examples = []
    for file, name in class_folders.items():
        doubt = layout_doubt or doubt_about_foreign(name, str(file))
        examples.append(Example(str(file), file, as_label(name), doubt=doubt))
    return annotate_from(label_files, examples, read_table)


def _image_root(folder: Path, files: Sequence[Path]) -> Path:
    """Return the folder, or an images/ in it that holds all the files and so is no class."""
    inner = folder / files[0].relative_to(folder).parts[0]
    if PHOTO_FOLDER.fullmatch(inner.name) and all(inner in file.parents for file in files):
        return inner
    return folder


def _refuse_loose_images(root: Path, files: Sequence[Path], label_files: Sequence[Path]) -> None:
    loose = [file for file in files if file.parent == root]
    if not loose:
        return
    remedy = "move those into a class folder or out of the set"
    if label_files:
        remedy += f", or give {label_files[0]} instead of the folder"
    raise DataError(
        f"{root} holds both class folders and {len(loose)} images outside them, such as "
        f"{loose[0].name}: {remedy}."
    )


def _doubt_about_classes(root: Path, files: Sequence[Path]) -> str | None:
    """Return a doubt if the folders all hold the same folders, as splits under any name would."""
    subfolders: dict[str, set[str]] = defaultdict(set)
    for file in files:
        folders = file.relative_to(root).parts[:-1]
        if len(folders) < 2:
            return None
        subfolders[folders[0]].add(folders[1])
    if len(subfolders) < 2:
        return None

    fullest = max(subfolders.values(), key=len)
    for names in subfolders.values():
        # A small split may lack a rare class, so half of the names are enough.
        shared = names & fullest
        if len(shared) < max(2, len(names) / 2):
            return None
    # Classes that are each divided by split or by date are classes all the same.
    if all(parse_split_name(name) or _DATE.fullmatch(name) for name in fullest):
        return None
    return (
        f"The folders {quote_some(subfolders)} in {root} each hold {quote_some(fullest)}, so they may be "
        f"splits, not classes. If they are, give each with a {option('data')} or "
        f"{option('calibration')} of its own."
    )


def _refuse_listing(error: OSError) -> None:
    raise DataError(f"Cannot list {error.filename}: {error.strerror}.") from error


def _should_enter(folder: Path) -> bool:
    if _is_hidden(folder.name):
        return False
    # A link to a folder above would list its images again and again.
    return not folder.parent.resolve().is_relative_to(folder.resolve())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def _is_image(path: Path) -> bool:
    has_suffix = path.suffix.removeprefix(".").isalpha()
    if has_suffix or not path.is_file():
        return path.suffix.lower() in IMAGE_SUFFIXES
    # Downloads often lose their suffix.
    try:
        with path.open("rb") as file:
            return format_of(file.read(_SIGNATURE_BYTES)) is not None
    except OSError:
        return False
