"""Join lists of examples so that each file counts once, and has one label."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.datasets.example import Example
from demur.datasets.labels import same_label
from demur.errors import DataError


def join(examples: Iterable[Example]) -> list[Example]:
    joined: dict[Hashable, Example] = {}
    for position, example in enumerate(examples):
        key = tuple(map(file_identity, example.files)) or position
        joined[key] = _merged(joined[key], example) if key in joined else example
    return list(joined.values())


def file_identity(path: Path) -> Hashable:
    """Equal for all the names of one file, links among them."""
    try:
        status = path.stat()
    except (OSError, ValueError):  # A missing file is reported when it is decoded.
        return path.absolute()
    return status.st_dev, status.st_ino


def _merged(first: Example, second: Example) -> Example:
    name = first.name
    if second.name != first.name:
        name += f" (the same file as {second.name})"
    if first.label and second.label and not same_label(first.label, second.label):
        raise DataError(
            f"{name} has two labels, {first.label!r} and {second.label!r}. Multi-label data is "
            "not supported yet: give it one label, or leave it out with --exclude."
        )
    if first.group and second.group and first.group != second.group:
        raise DataError(
            f"{name} is in two groups, {first.group!r} and {second.group!r}: make them one group."
        )
    if first.target is not None and second.target is not None and not _same_target(first, second):
        raise DataError(f"{name} has two different targets: keep one of them.")
    known = second if first.label is None and first.target is None else first
    return replace(
        known,
        group=first.group or second.group,
        missing_mark=first.missing_mark or second.missing_mark,
    )


def _same_target(first: Example, second: Example) -> bool:
    if isinstance(first.target, np.ndarray) and isinstance(second.target, np.ndarray):
        return np.array_equal(first.target, second.target, equal_nan=True)
    if isinstance(first.target, Path) and isinstance(second.target, Path):
        return file_identity(first.target) == file_identity(second.target)
    return False
