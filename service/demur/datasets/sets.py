"""Open a set of images in whichever form it is kept."""

import re
from collections.abc import Hashable
from pathlib import Path

from demur.datasets.arrays import read_idx, read_npz
from demur.datasets.example import Example
from demur.datasets.folders import read_folder
from demur.datasets.joining import Data, Part, file_identity, join, parts_of
from demur.datasets.label_files import Reader
from demur.datasets.selection import EVERYTHING, Exclusions, Selection, with_group
from demur.datasets.tables import TABLE_SUFFIXES, read_table
from demur.errors import DataError
from demur.system.spelling import option


def open_set(data: Data, selection: Selection = EVERYTHING) -> list[Example]:
    """List a set's images without decoding them.

    Args:
        data: A folder, a table, an .npz archive, an IDX images file or a list of examples, or
            several of those, which are joined.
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
        if identity not in opened:
            opened.add(identity)
            examples += _open_part(read, part, selection)
    return join(examples)


def read_file(path: Path) -> list[Example]:
    """Read the images and labels of a table, an .npz archive or an IDX images file."""
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return read_table(path)
    if suffix == ".npz":
        return read_npz(path)
    if "idx" in path.name or "ubyte" in path.name:
        return read_idx(path)
    raise DataError(
        f"{path} is not a set of images: give a folder, a .csv, an .npz or an IDX images file."
    )


def _open_part(read: Reader, part: Part, selection: Selection) -> list[Example]:
    name = "the list" if isinstance(part, list) else str(part)
    root = _root_of(part)
    exclusions = Exclusions(root, selection.exclude)

    examples = []
    for example in _read_part(read, part, exclusions):
        left_out = [file for file in example.files if exclusions.leaves_out(file)]
        if not left_out:
            examples.append(example)
    exclusions.log_counts(name)

    if not examples and selection.exclude:
        raise DataError(
            f"There are no images in {name} that {option('exclude')} does not leave out."
        )
    if not examples:
        raise DataError(f"There are no images in {name}.")
    if selection.group_by is None:
        return examples
    pattern = re.compile(selection.group_by)
    return [with_group(example, root, pattern) for example in examples]


def _root_of(part: Part) -> Path:
    """Return the folder from which a set's paths start."""
    if isinstance(part, list):
        return Path()
    path = Path(part)
    return path if path.is_dir() else path.parent


def _read_part(read: Reader, part: Part, exclusions: Exclusions) -> list[Example]:
    if isinstance(part, list):
        return part
    path = Path(part)
    if path.is_dir():
        return read_folder(path, read, exclusions)
    if not path.exists():
        raise DataError(f"{part} does not exist.")
    return read(path)
