"""Notice segmentation masks among a folder's photos, where they would be learnt as photos."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from demur.errors import DataError

_MASK_WORDS = "masks?|seg|segmentations?|labels?|gt|ground[ _-]?truths?|annotations?|trimaps?"
_MASK_FOLDER = re.compile(
    rf"(.*[ _-])?({_MASK_WORDS})|Segmentation(Class|Object)", flags=re.IGNORECASE
)
_MASK_NAMES = (
    re.compile(rf"(?P<photo>.+?)[ _.-]({_MASK_WORDS})(?P<number>[ _-]?\d+)?", flags=re.IGNORECASE),
    re.compile(rf"({_MASK_WORDS})[ _.-](?P<photo>.+)(?P<number>)", flags=re.IGNORECASE),
)
PHOTO_FOLDER = re.compile(r"(jpeg)?(images?|imgs?|photos?)", flags=re.IGNORECASE)
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".webp")
_MASK_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff")


def refuse_masks(root: Path, files: Sequence[Path]) -> None:
    masks = dict([*_by_suffix(files), *_by_name(files), *_by_folder(root, files)])
    if not masks:
        return
    globs = sorted(set(masks.values()))
    options = " ".join(f"--exclude {shlex.quote(glob)}" for glob in globs)
    others = [file for file in files if file not in masks and any(map(file.match, globs))]
    cost = f" (which also leaves out {len(others):,} more, such as {others[0]})" if others else ""
    raise DataError(
        f"{root} holds {len(masks):,} files that look like masks of its photos, such as "
        f"{min(masks)}. Leave them out with {options}{cost}. If they are photos, list the set "
        "in a CSV."
    )


def _by_suffix(files: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """x.png beside x.jpg. Downloads share a name now and then, so it must be a folder's habit."""
    photos = {file.with_suffix("") for file in files if file.suffix.lower() in _PHOTO_SUFFIXES}
    twins = [
        file
        for file in files
        if file.suffix.lower() in _MASK_SUFFIXES and file.with_suffix("") in photos
    ]
    photo_counts = Counter(photo.parent for photo in photos)
    twin_counts = Counter(twin.parent for twin in twins)
    if any(2 * count >= photo_counts[folder] for folder, count in twin_counts.items()):
        yield from ((twin, f"*{twin.suffix}") for twin in twins)


def _by_name(files: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """x_mask.png or mask_x.png beside x.jpg. Alone, it may be a photo of someone in a mask."""
    stems = {(file.parent, file.stem) for file in files}
    for file in files:
        for pattern in _MASK_NAMES:
            match = pattern.fullmatch(file.stem)
            if match and (file.parent, match["photo"]) in stems:
                before = file.stem[: match.start("photo")]
                after = file.stem[match.end("photo") :].removesuffix(match["number"] or "")
                number = "*" if match["number"] else ""
                yield file, f"{before}*{after}{number}{file.suffix}"


def _by_folder(root: Path, files: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """masks/ beside images/ or beside the photos. Beside no_mask/, mask/ is a class."""
    inside: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        inside[file.parent].append(file)
    # A folder also holds what is in the folders below it.
    for folder, held in [(folder, held.copy()) for folder, held in inside.items()]:
        for above in folder.parents:
            if above.is_relative_to(root):
                inside[above] += held
    inside.pop(root, None)
    stems = {(file.parent, file.stem) for file in files}
    with_photo_folder = {folder.parent for folder in inside if PHOTO_FOLDER.fullmatch(folder.name)}
    for folder, held in inside.items():
        if _MASK_FOLDER.fullmatch(folder.name) and (
            folder.parent in with_photo_folder
            or folder.name.lower() == "ground_truth"
            or any((folder.parent, file.stem) in stems for file in held)
        ):
            yield from ((file, folder.name) for file in held)
