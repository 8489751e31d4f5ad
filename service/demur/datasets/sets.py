"""Open a set of images in whichever form it is kept."""

import re
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from demur.datasets.arrays import read_idx, read_npz
from demur.datasets.example import Example
from demur.datasets.folders import read_folder
from demur.datasets.joining import Data, file_identity, join, parts_of
from demur.datasets.label_files import Reader
from demur.datasets.label_tables import read_table
from demur.datasets.labels import FOREIGN
from demur.datasets.rows import TABLE_SUFFIXES
from demur.datasets.selection import EVERYTHING, Exclusions, Selection, with_group
from demur.datasets.split_names import UNASSIGNED
from demur.datasets.walking import entries, has_image_suffix
from demur.datasets.zips import locate
from demur.errors import DataError
from demur.system.spelling import option

_IDX_IMAGES = re.compile(r".*idx3[-._]?ubyte(\.gz)?")
_UNPACK_IT = "unpack it, and give the folder"
_SAVE_AS_CSV = "save it as a CSV"
_REMEDIES = {
    **dict.fromkeys((".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"), _UNPACK_IT),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), _SAVE_AS_CSV),
    **dict.fromkeys(
        (".parquet", ".arrow", ".tfrecord", ".tfrec", ".h5", ".hdf5"),
        "save its images as files, in a folder for each class",
    ),
}
"""What to do with the kinds of file in which sets are published, but which are not read."""


def open_set(data: Data, selection: Selection = EVERYTHING) -> list[Example]:
    """List a set's images without decoding them.

    Args:
        data: A folder, a table, a zip, an .npz archive, an IDX images file or a list of
            examples, or several of those, which are joined.
        selection: The files to leave out, and how to find groups in the paths.

    Raises:
        DataError: A set is missing, empty or ambiguous, or two sets disagree about a file.
    """
    return open_with(read_file, data, selection)


def open_with(read: Reader, data: Data, selection: Selection) -> list[Example]:
    """List a set's images as `open_set` does, but with `read` for tables and archives."""
    examples: list[Example] = []
    opened: set[Hashable] = set()
    for part in parts_of(data):
        identity = id(part) if isinstance(part, list) else file_identity(Path(part))
        if identity in opened:
            continue
        opened.add(identity)
        if isinstance(part, list):
            exclusions = Exclusions(Path(), selection.exclude)
            examples += _selected(part, "the list", Path(), exclusions, selection)
        else:
            examples += _open_path(read, Path(part), selection)

    labels = {example.label for example in examples}
    return join(_in_enclosing_class(example, labels) for example in examples)


def read_file(path: Path, exclusions: Exclusions) -> list[Example]:
    """Read the images and labels of a table, an .npz archive or an IDX images file."""
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return read_table(path, exclusions)
    if suffix == ".npz":
        return read_npz(path)
    if has_image_suffix(path.name):
        raise DataError(f"{path} is one image, not a set of images: give the folder of the set.")
    if re.search(r"ubyte|idx\d?(\.gz)?$", path.name) or ("idx" in path.name and not suffix):
        return read_idx(path)
    remedy = _REMEDIES.get(suffix, "give a folder, a .zip, a .csv, an .npz or an IDX images file")
    raise DataError(f"{path} is not a set of images that can be read: {remedy}.")


def _open_path(read: Reader, given: Path, selection: Selection) -> list[Example]:
    """Open a file or a folder, and call what is in a zip by its path through the zip."""
    place = locate(given)
    try:
        examples = _open_on_disk(read, place.path, str(given), selection)
    except DataError as error:
        if place.unpacked is None:
            raise
        raise DataError(place.as_given(str(error))) from error
    if place.unpacked is None:
        return examples
    place.refuse_outside(file for example in examples for file in example.files)
    return [
        replace(
            example,
            name=place.as_given(example.name),
            doubt=example.doubt and place.as_given(example.doubt),
        )
        for example in examples
    ]


def _open_on_disk(read: Reader, path: Path, name: str, selection: Selection) -> list[Example]:
    if not path.exists():
        raise DataError(f"{name} does not exist.")
    root = path if path.is_dir() else path.parent
    exclusions = Exclusions(root, selection.exclude)
    if not path.is_dir():
        return _selected(read(path, exclusions), name, root, exclusions, selection)
    _refuse_idx_folder(path, exclusions)
    examples = read_folder(path, read, exclusions)
    if not examples:
        _refuse_packed_images(path)
    return _selected(examples, name, root, exclusions, selection)


def _refuse_idx_folder(folder: Path, exclusions: Exclusions) -> None:
    # Kaggle keeps each file in a folder of the same name.
    found = [*folder.glob("*idx3*"), *folder.glob("*idx3*/*")]
    files = [file for file in found if _IDX_IMAGES.fullmatch(file.name) and file.is_file()]
    files = [file for file in files if not exclusions.leaves_out(file)]
    if files:
        raise DataError(f"{folder} holds IDX files: name the images file, such as {max(files)}.")


def _refuse_packed_images(folder: Path) -> None:
    """Raise a DataError if a folder without image files holds a file that may hold images."""
    below = [file for subfolder in entries(folder) for file in entries(subfolder)]
    for file in entries(folder) + below:
        suffix = file.suffix.lower()
        if suffix in (".zip", ".npz"):
            raise DataError(f"There are no images in {folder}, but it holds {file}: name that.")
        if suffix in _REMEDIES and _REMEDIES[suffix] != _SAVE_AS_CSV:
            raise DataError(
                f"There are no images in {folder}, and {file} cannot be read: {_REMEDIES[suffix]}."
            )


def _selected(
    found: list[Example], name: str, root: Path, exclusions: Exclusions, selection: Selection
) -> list[Example]:
    examples = [example for example in found if not any(map(exclusions.leaves_out, example.files))]
    exclusions.log_counts(name)

    if not examples and selection.exclude:
        raise DataError(
            f"There are no images in {name} that {option('exclude')} does not leave out."
        )
    if not examples:
        raise DataError(f"There are no images in {name}.")
    examples = _with_whole_splits(examples)
    if selection.group_by is None:
        return examples
    pattern = re.compile(selection.group_by)
    return [with_group(example, root, pattern) for example in examples]


def _with_whole_splits(examples: list[Example]) -> list[Example]:
    """Give a split to all of one set's images, or to none if they would all have the same."""
    splits = {example.split for example in examples}
    if splits == {None}:
        return examples
    if len(splits) == 1:  # The user has named that split, as with test.csv.
        return [replace(example, split=None) for example in examples]
    return [replace(example, split=example.split or UNASSIGNED) for example in examples]


def _in_enclosing_class(example: Example, labels: set[str | None]) -> Example:
    """Undo the reading of cat/day1/ as the class day1, if another set has the class cat."""
    if example.enclosing_folder is None or example.enclosing_folder not in labels:
        return example
    if example.label == FOREIGN:
        return example
    return replace(example, label=example.enclosing_folder, doubt=None)
