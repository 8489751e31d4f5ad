"""Read sets that are kept as folders of image files."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import quote

from demur.datasets.example import Example
from demur.datasets.label_files import Reader, annotate_from, find_label_files, label_from
from demur.datasets.labels import FOREIGN, as_label, doubt_about_foreign, quote_some
from demur.datasets.masks import PHOTO_FOLDER, refuse_masks
from demur.datasets.selection import Exclusions
from demur.datasets.split_names import parse_split_name, role_of, splits_among
from demur.datasets.walking import entries, image_files
from demur.errors import DataError
from demur.system.spelling import option, repeated_option

_DATE = re.compile(r"(19|20)\d\d([-_.]?\d\d){0,2}")
_ASSET_FOLDER = re.compile("assets|docs?|figures?|figs|media|static|resources", flags=re.IGNORECASE)

log = logging.getLogger("demur")


def read_folder(folder: Path, read_table: Reader, exclusions: Exclusions) -> list[Example]:
    """Read a folder of class folders, or a flat folder, whose labels may be in a table.

    Raises:
        DataError: The folder holds splits or masks, or its labels are ambiguous.
    """
    files = [file for file in image_files(folder) if not exclusions.leaves_out(file)]
    if not files:
        return []
    refuse_masks(folder, files)

    levels = [folder]
    files = _without_illustrations(folder, files)
    while _is_wrapper(levels[-1], files):
        levels.append(levels[-1] / _top_folder(levels[-1], files[0]))
        files = _without_illustrations(levels[-1], files)
    root = levels[-1]

    class_folders = {file: _top_folder(root, file) for file in files if file.parent != root}
    splits = splits_among(set(class_folders.values()))
    if splits:
        likeliest = max(splits, key=lambda name: role_of(name) == "training")
        raise DataError(
            f"{root} holds splits ({', '.join(splits)}), not classes: name one of them, such as "
            f"{root / likeliest}, or repeat the option for several."
        )

    label_files = [file for level in levels for file in find_label_files(level, files, exclusions)]
    enclosing = None
    if root != folder and root.name not in class_folders.values() and not label_files:
        enclosing = root.name
    if not class_folders:
        examples = [Example(str(file), file, enclosing_folder=enclosing) for file in files]
        return label_from(folder, label_files, examples, read_table, exclusions)

    _refuse_loose_images(root, files, label_files)
    inner_folders = _inner_folders(class_folders, root)
    layout_doubt = _doubt_about_classes(root, class_folders, inner_folders)
    # Each class folder may be divided, as in cat/train and cat/test.
    inner_names = set(inner_folders.values())
    are_divided = len(inner_names) > 1 and set(splits_among(inner_names)) == inner_names
    if root != folder:
        log.info("The folders in %s are taken for the classes.", root)
    examples = []
    for file, name in class_folders.items():
        example = Example(
            name=str(file),
            source=file,
            label=as_label(name),
            doubt=layout_doubt or doubt_about_foreign(name, str(file)),
            enclosing_folder=enclosing,
            split=role_of(inner_folders[file]) if are_divided else None,
        )
        examples.append(example)
    return annotate_from(label_files, examples, read_table, exclusions)


def _inner_folders(files: Collection[Path], root: Path) -> dict[Path, str]:
    """Return the folder that each file is in within its class folder, if all are in one."""
    depth = len(root.parts) + 1
    if any(len(file.parent.parts) <= depth for file in files):
        return {}
    return {file: file.parts[depth] for file in files}


def _top_folder(root: Path, file: Path) -> str:
    return file.parts[len(root.parts)]


def _is_wrapper(folder: Path, files: Sequence[Path]) -> bool:
    """Return whether all of the files are in one folder inside this one, which is no class."""
    names = {_top_folder(folder, file) for file in files}
    if len(names) > 1 or files[0].parent == folder:
        return False
    inner = folder / names.pop()
    if as_label(inner.name) == FOREIGN:
        return False
    # Zipping a folder, and unpacking that into a folder of its own, both add a level.
    is_repeated = inner.name == folder.absolute().name
    if is_repeated or folder.suffix.lower() == ".zip" or PHOTO_FOLDER.fullmatch(inner.name):
        return True
    if splits_among([inner.name]):
        return role_of(inner.name) == role_of(folder.absolute().name)

    deeper = [file for file in files if file.parent != inner]
    subfolders = {_top_folder(inner, file) for file in deeper}
    if len(deeper) < len(files) and not _readmes(inner):
        return False
    holds_classes = len({file.parent for file in deeper}) > 1
    return holds_classes and not all(_DATE.fullmatch(name) for name in subfolders)


def _readmes(folder: Path) -> list[Path]:
    return [file for file in entries(folder) if "readme" in file.name.lower() and file.is_file()]


def _without_illustrations(folder: Path, files: list[Path]) -> list[Path]:
    """Return the files without the pictures that only describe the set, such as a README's."""
    by_entry: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        by_entry[_top_folder(folder, file)].append(file)
    nested = [file for file in files if file.parent != folder]
    if not nested:
        return files

    illustrations = set()
    if len({file.parent for file in nested}) > 1 and len(files) - len(nested) < len(nested):
        illustrations = set(files).difference(nested)
    text = " ".join(file.read_text("utf-8", "replace") for file in _readmes(folder))
    for name, held in by_entry.items():
        paths = (file.relative_to(folder).as_posix() for file in held)
        shown = (path in text or quote(path) in text for path in paths)
        # A README may show a few images of a class too, but hardly all of them.
        enough = any if _ASSET_FOLDER.fullmatch(name) else all
        if enough(shown):
            illustrations.update(held)

    if len(illustrations) in (0, len(files)):
        return files
    log.warning(
        "Passed over %d images that are in no class folder, such as %s.",
        len(illustrations),
        min(illustrations),
    )
    return [file for file in files if file not in illustrations]


def _refuse_loose_images(root: Path, files: Sequence[Path], label_files: Sequence[Path]) -> None:
    loose = [file for file in files if file.parent == root]
    if not loose:
        return
    subfolders = sorted({_top_folder(root, file) for file in files if file.parent != root})
    remedy = (
        "Move those into a class folder or out of the set. If they are the set, leave the "
        f"folders out with {repeated_option('exclude', *subfolders)}"
    )
    if label_files:
        remedy += f", or give {label_files[0]} instead of the folder"
    raise DataError(
        f"{root} holds both class folders and {len(loose)} images outside them, such as "
        f"{loose[0].name}. {remedy}."
    )


def _doubt_about_classes(
    root: Path, class_folders: dict[Path, str], inner_folders: dict[Path, str]
) -> str | None:
    """Return a doubt if the folders all hold the same folders, as splits under any name would."""
    subfolders: dict[str, set[str]] = defaultdict(set)
    for file, name in inner_folders.items():
        subfolders[class_folders[file]].add(name)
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
        f"The folders {quote_some(subfolders)} in {root} each hold {quote_some(fullest)}, so "
        f"they may be splits, not classes. If they are, give each with a {option('data')} or "
        f"{option('calibration')} of its own."
    )
