"""Notice segmentation masks among a folder's photos, where they would be learnt as photos."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from demur.errors import DataError
from demur.system.spelling import repeated_option

PHOTO_FOLDER = re.compile(r"(jpeg)?(images?|imgs?|photos?)", flags=re.IGNORECASE)

_MASK_WORDS = "masks?|seg|segmentations?|labels?|gt|ground[ _-]?truths?|annotations?|trimaps?"
_MASK_FOLDER = re.compile(
    rf"(.*[ _-])?({_MASK_WORDS})|Segmentation(Class|Object)", flags=re.IGNORECASE
)
_MASK_WORD_LAST = re.compile(
    rf"(?P<photo>.+?)(?P<mark>[ _.-]({_MASK_WORDS}))(?P<number>[ _-]?\d+)?", flags=re.IGNORECASE
)
_MASK_WORD_FIRST = re.compile(rf"(?P<mark>({_MASK_WORDS})[ _.-])(?P<photo>.+)", flags=re.IGNORECASE)
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".webp")
_MASK_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff")

_Masks = dict[Path, str]
"""Files that look like masks, each with a glob that would leave it out."""


def refuse_masks(root: Path, files: Sequence[Path]) -> None:
    """Raise a DataError, which says what to exclude, if some of the files look like masks."""
    masks = _masks_by_suffix(files) | _masks_by_name(files) | _masks_by_folder(root, files)
    if not masks:
        return

    globs = sorted(set(masks.values()))
    remedy = f"Leave them out with {repeated_option('exclude', *globs)}"
    photos = [file for file in files if file not in masks]
    lost = [photo for photo in photos if any(photo.match(glob) for glob in globs)]
    if lost:
        remedy += f" (which also leaves out {len(lost):,} more, such as {lost[0]})"
    raise DataError(
        f"{root} holds {len(masks):,} files that look like masks of its photos, such as "
        f"{min(masks)}. {remedy}. If they are photos, list the set in a CSV."
    )


def _masks_by_suffix(files: Sequence[Path]) -> _Masks:
    """Find x.png beside x.jpg."""
    photos = {file.with_suffix("") for file in files if file.suffix.lower() in _PHOTO_SUFFIXES}
    twins = [
        file
        for file in files
        if file.suffix.lower() in _MASK_SUFFIXES and file.with_suffix("") in photos
    ]
    # Downloads share a name now and then, so half of some folder's photos must have a twin.
    photo_counts = Counter(photo.parent for photo in photos)
    twin_counts = Counter(twin.parent for twin in twins)
    if all(count < photo_counts[folder] / 2 for folder, count in twin_counts.items()):
        return {}
    return {twin: f"*{twin.suffix}" for twin in twins}


def _masks_by_name(files: Sequence[Path]) -> _Masks:
    """Find x_mask.png or mask_x.png beside x.jpg. Alone, it may show someone in a mask."""
    stems = _stems_by_folder(files)
    masks = {}
    for file in files:
        neighbours = stems[file.parent]

        match = _MASK_WORD_LAST.fullmatch(file.stem)
        if match and match["photo"] in neighbours:
            any_number = "*" if match["number"] else ""
            masks[file] = f"*{match['mark']}{any_number}{file.suffix}"

        match = _MASK_WORD_FIRST.fullmatch(file.stem)
        if match and match["photo"] in neighbours:
            masks[file] = f"{match['mark']}*{file.suffix}"
    return masks


def _masks_by_folder(root: Path, files: Sequence[Path]) -> _Masks:
    """Find masks/ beside images/ or beside the photos. Beside no_mask/, mask/ is a class."""
    contents = _contents_by_folder(root, files)
    stems = _stems_by_folder(files)
    with_photo_folder = {
        folder.parent for folder in contents if PHOTO_FOLDER.fullmatch(folder.name)
    }
    masks = {}
    for folder, held in contents.items():
        if not _MASK_FOLDER.fullmatch(folder.name):
            continue
        beside_photo_folder = folder.parent in with_photo_folder
        beside_photos = any(file.stem in stems[folder.parent] for file in held)
        if beside_photo_folder or beside_photos or folder.name.lower() == "ground_truth":
            masks.update(dict.fromkeys(held, folder.name))
    return masks


def _stems_by_folder(files: Sequence[Path]) -> defaultdict[Path, set[str]]:
    stems = defaultdict(set)
    for file in files:
        stems[file.parent].add(file.stem)
    return stems


def _contents_by_folder(root: Path, files: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the files that each folder below the root holds, at any depth."""
    contents = defaultdict(list)
    for file in files:
        depth = len(file.parent.parts) - len(root.parts)
        for folder in file.parents[:depth]:
            contents[folder].append(file)
    return contents
