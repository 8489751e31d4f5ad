"""Open a set of images in whichever form it is kept."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path

from demur.datasets.arrays import read_idx, read_npz
from demur.datasets.example import Example
from demur.datasets.folders import read_folder
from demur.datasets.joining import file_identity, join
from demur.datasets.labels import FOREIGN
from demur.datasets.patterns import group_of, is_excluded
from demur.datasets.tables import TABLE_SUFFIXES, read_table
from demur.errors import DataError

Part = str | PathLike[str] | list[Example]
Data = Part | Sequence[Part]
"""A path, a list of examples, or several of those, which are joined."""


@dataclass(frozen=True)
class Selection:
    """Which of a set's files are used, and which of them belong together."""

    exclude: Sequence[str] = ()
    """Globs for the files and folders to leave out."""
    group_by: str | None = None
    """A regular expression whose first capture group, or whole match, is a path's group."""

    def __post_init__(self) -> None:
        globs = (self.exclude,) if isinstance(self.exclude, str) else tuple(self.exclude)
        object.__setattr__(self, "exclude", globs)
        if not all(Path(glob).parts for glob in globs):
            raise DataError("--exclude needs a pattern, such as '*_mask.png'.")
        try:
            re.compile(self.group_by or "")
        except re.error as error:
            raise DataError(
                f"--group-by '{self.group_by}' is not a regular expression: {error}. One that "
                r"takes part7 from part7_left.jpg is '(part\d+)_'."
            ) from error


EVERYTHING = Selection()


def open_set(data: Data, selection: Selection = EVERYTHING) -> list[Example]:
    """List a set's images without decoding them."""
    return open_with(read_file, data, selection)


def open_with(
    read: Callable[[Path], list[Example]], data: Data, selection: Selection
) -> list[Example]:
    """As `open_set`, with `read` for the tables and archives."""
    examples: list[Example] = []
    opened = set()
    for part in parts_of(data):
        identity = id(part) if isinstance(part, list) else file_identity(Path(part))
        if identity not in opened:
            opened.add(identity)
            examples += _open_part(read, part, selection)
    return join(examples)


def parts_of(data: Data) -> list[Part]:
    """The sets that `data` joins."""
    if isinstance(data, str | PathLike):
        return [data]
    if isinstance(data, list | tuple):
        examples = [item for item in data if isinstance(item, Example)]
        if len(examples) == len(data):
            return [examples]
        sets = [item for item in data if not isinstance(item, Example)]
        if not examples:
            return [part for item in sets for part in parts_of(item)]
    raise DataError("A set is a path, a list of demur.images.example.Example, or a list of sets.")


def read_file(path: Path) -> list[Example]:
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_table(path)
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    if "idx" in path.name or "ubyte" in path.name:
        return read_idx(path)
    raise DataError(
        f"{path} is not a set of images: give a folder, a .csv, an .npz or an IDX images file."
    )


def _open_part(
    read: Callable[[Path], list[Example]], part: Part, selection: Selection
) -> list[Example]:
    if isinstance(part, list):
        root = Path()
        examples = part
    elif Path(part).is_dir():
        root = Path(part)
        examples = read_folder(root, read, selection.exclude)
    elif Path(part).exists():
        root = Path(part).parent
        examples = read(Path(part))
    else:
        raise DataError(f"{part} does not exist.")
    excluded = partial(is_excluded, root=root, globs=selection.exclude)
    examples = [example for example in examples if not any(map(excluded, example.files))]
    if not examples:
        where = "the list" if isinstance(part, list) else part
        but = " that --exclude does not leave out" if selection.exclude else ""
        raise DataError(f"There are no images in {where}{but}.")
    if selection.group_by is None:
        return examples
    pattern = re.compile(selection.group_by)
    return [_grouped(example, root, pattern) for example in examples]


def _grouped(example: Example, root: Path, pattern: re.Pattern[str]) -> Example:
    group = group_of(example.files[0], root, pattern) if example.files else None
    if group is None and example.label == FOREIGN:  # These come from elsewhere, with other names.
        return example
    if group is None:
        raise DataError(
            f"--group-by '{pattern.pattern}' finds no group in {example.name}. It must match the "
            "path of every image: widen it, or give the groups in a CSV's `group` column."
        )
    if example.group not in (None, group):
        raise DataError(
            f"{example.name} has the group {example.group!r}, but --group-by gives {group!r}: "
            "leave out either the option or the `group` column."
        )
    return replace(example, group=group)
