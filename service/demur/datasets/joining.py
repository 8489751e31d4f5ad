"""Join several sets into one, in which each file counts once and has one label."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from demur.datasets.example import Example, Target
from demur.datasets.label_text import same_label
from demur.datasets.labels import FOREIGN
from demur.errors import DataError
from demur.system.spelling import option

Part = str | PathLike[str] | list[Example]
"""One set: a path, or a list of examples."""
Data = Part | Sequence[Part]
"""One set, or several that are to be joined."""


def parts_of(data: Data) -> list[Part]:
    """Return the sets that `data` joins.

    Raises:
        DataError: `data` is of another type, or mixes examples with sets.
    """
    if isinstance(data, str | PathLike):
        return [data]
    if isinstance(data, list | tuple):
        examples = [item for item in data if isinstance(item, Example)]
        sets = [item for item in data if not isinstance(item, Example)]
        if not sets:
            return [examples]
        if not examples:
            return [part for item in sets for part in parts_of(item)]
    raise DataError("A set is a path, a list of demur.datasets.example.Example, or a list of sets.")


def paths_in(data: Data) -> list[Path]:
    """Return the paths of those sets in `data` that are on disk."""
    return [Path(part) for part in parts_of(data) if not isinstance(part, list)]


def join(examples: Iterable[Example]) -> list[Example]:
    """Return the examples in order, with those that name the same file merged into one.

    Raises:
        DataError: One file has two labels, groups or targets, or is foreign and has a target.
    """
    joined: dict[Hashable, Example] = {}
    for position, example in enumerate(examples):
        identities = tuple(file_identity(file) for file in example.files)
        key = identities or position  # Images in memory are never merged.
        if key in joined:
            joined[key] = _merge(joined[key], example)
        else:
            joined[key] = example
    return list(joined.values())


def file_identity(path: Path) -> Hashable:
    """Return a value that is equal for all the names of one file, links among them."""
    try:
        status = path.stat()
    except (OSError, ValueError):  # A missing file is reported when it is decoded.
        return path.absolute()
    return status.st_dev, status.st_ino


def _merge(first: Example, second: Example) -> Example:
    _refuse_conflict(first, second)
    first_is_blank = first.label is None and first.target is None
    return replace(
        second if first_is_blank else first,
        group=first.group or second.group,
        missing_mark=first.missing_mark or second.missing_mark,
    )


def _refuse_conflict(first: Example, second: Example) -> None:
    name = first.name
    if second.name != first.name:
        name += f" (the same file as {second.name})"

    if first.label and second.label and not same_label(first.label, second.label):
        raise DataError(
            f"{name} has two labels, {first.label!r} and {second.label!r}. Multi-label data is "
            f"not supported yet: give it one label, or leave it out with {option('exclude')}."
        )
    if first.group and second.group and first.group != second.group:
        raise DataError(
            f"{name} is in two groups, {first.group!r} and {second.group!r}: make them one group."
        )
    if not _targets_agree(first.target, second.target):
        raise DataError(f"{name} has two different targets: keep one of them.")
    has_target = first.target is not None or second.target is not None
    if has_target and FOREIGN in (first.label, second.label):
        raise DataError(f"{name} is labelled {FOREIGN}, and also has a target: keep one of them.")


def _targets_agree(first: Target | None, second: Target | None) -> bool:
    if first is None or second is None:
        return True
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second, equal_nan=True)
    if isinstance(first, Path) and isinstance(second, Path):
        return file_identity(first) == file_identity(second)
    return False
