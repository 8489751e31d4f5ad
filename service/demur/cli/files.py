"""The files that `demur predict` reads, and the copies that it makes of the flagged ones."""

import filecmp
import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from demur.datasets.walking import image_files
from demur.errors import DataError, DemurError
from demur.system.atomic import atomic_file
from demur.system.spelling import option

Input = tuple[Path, ...]
"""The files of one answer: one for each frame that the network takes."""


def find_files(paths: Sequence[Path], copies: Path | None) -> dict[Path, Path]:
    """Return each image file, with its place under the folder that was named.

    Args:
        paths: Files and folders.
        copies: The folder of an earlier run's copies, which are passed over.

    Raises:
        DataError: A folder has no images.
    """
    files = {}
    for path in paths:
        if not path.is_dir():
            files[path] = Path(path.name)
            continue
        for file in _images_in(path, copies):
            files[file] = file.relative_to(path)
    return files


def in_frames(files: Sequence[Path], frames: int) -> list[Input]:
    """Return the files in order, in runs of as many as one answer takes.

    Raises:
        DataError: A file is left over.
    """
    if len(files) % frames:
        raise DataError("This model takes frames in pairs, but one file is left over.")
    return [tuple(files[start : start + frames]) for start in range(0, len(files), frames)]


def copy_file(file: Path, destination: Path) -> None:
    """Copy a file unless its copy is there, under a numbered name if another file has its own.

    Raises:
        DemurError: The copy cannot be written.
    """
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        for place in _numbered_names(destination):
            if not place.exists() or _is_truncated_copy(place, file):
                with atomic_file(place) as temporary:
                    shutil.copy2(file, temporary)
                return
            if filecmp.cmp(file, place, shallow=False):
                return
    except OSError as error:
        raise DemurError(f"Cannot copy {file} to {destination}: {error.strerror}.") from error


def _images_in(folder: Path, copies: Path | None) -> list[Path]:
    files = image_files(folder)
    if copies is not None and copies.resolve().is_relative_to(folder.resolve()):
        skipped = folder / copies.resolve().relative_to(folder.resolve())
        files = [file for file in files if not file.is_relative_to(skipped)]
    if files:
        return files
    if copies is None:
        raise DataError(f"There are no images in {folder}.")
    raise DataError(f"There are no images in {folder}, outside {option('copy_outliers')}.")


def _numbered_names(path: Path) -> Iterator[Path]:
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem} ({number})")


def _is_truncated_copy(copy: Path, file: Path) -> bool:
    if not copy.is_file() or copy.stat().st_size >= file.stat().st_size:
        return False
    return file.read_bytes().startswith(copy.read_bytes())
