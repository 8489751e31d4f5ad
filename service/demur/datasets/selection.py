"""Leave files out of a set, and group them, by their paths.

Both kinds of pattern read a path from its end, so that they mean the same whether a file is
reached through its folder, through a folder above, or through a table.
"""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from demur.datasets.example import Example
from demur.datasets.labels import FOREIGN
from demur.errors import DataError
from demur.system.spelling import option, repeated_option

log = logging.getLogger("demur")


@dataclass(frozen=True)
class Selection:
    """Which of a set's files are used, and which of them belong together.

    Raises:
        DataError: A glob is empty, or `group_by` is not a regular expression.
    """

    exclude: Sequence[str] = ()
    """Globs for the files and folders to leave out. A single glob may be given as a string."""
    group_by: str | None = None
    """A regular expression whose first capture group, or whole match, is a path's group."""

    def __post_init__(self) -> None:
        globs = [self.exclude] if isinstance(self.exclude, str) else self.exclude
        object.__setattr__(self, "exclude", tuple(globs))
        if not all(Path(glob).parts for glob in self.exclude):
            raise DataError(f"{option('exclude')} needs a pattern, such as '*_mask.png'.")
        try:
            re.compile(self.group_by or "")
        except re.error as error:
            raise DataError(
                f"{option('group_by')} '{self.group_by}' is not a regular expression: {error}. "
                r"One that takes part7 from part7_left.jpg is '(part\d+)_'."
            ) from error


EVERYTHING = Selection()


class Exclusions:
    """The globs that leave files out of one set, whose folder is `root`, and what each matched."""

    def __init__(self, root: Path, globs: Sequence[str]) -> None:
        self._root = root
        self._matched: dict[str, set[Path]] = {glob: set() for glob in globs}

    def leaves_out(self, file: Path) -> bool:
        """Return whether a glob matches the file, or a folder between the root and the file."""
        globs = [glob for glob in self._matched if _matches(glob, file, self._root)]
        for glob in globs:
            self._matched[glob].add(file)
        return len(globs) > 0

    def log_counts(self, set_name: str) -> None:
        """Log how many files each glob has left out, so that a mistyped one shows."""
        for glob, files in self._matched.items():
            spelt = repeated_option("exclude", glob)
            if files:
                count = "1 file" if len(files) == 1 else f"{len(files):,} files"
                log.info("%s leaves out %s of %s.", spelt, count, set_name)
            else:
                log.info("%s matches no file in %s.", spelt, set_name)


def with_group(example: Example, root: Path, pattern: re.Pattern[str]) -> Example:
    """Return the example with the group that a pattern finds in its path.

    Raises:
        DataError: The pattern finds no group, or the example already has another.
    """
    group = _find_group(pattern, example.files[0], root) if example.files else None
    if group is None and example.label == FOREIGN:  # These come from elsewhere, with other names.
        return example
    if group is None:
        raise DataError(
            f"{option('group_by')} '{pattern.pattern}' finds no group in {example.name}. It must "
            "match the path of every image: widen it, or give the groups in a CSV's `group` column."
        )
    if example.group not in (None, group):
        raise DataError(
            f"{example.name} has the group {example.group!r}, but {option('group_by')} gives "
            f"{group!r}: leave out either the option or the `group` column."
        )
    return replace(example, group=group)


def _matches(glob: str, file: Path, root: Path) -> bool:
    paths = _paths_below(root, file)
    # Path.match takes ** for a single folder, so each depth is written out.
    expansions = {glob.replace("/**/", "/" + "*/" * depth) for depth in range(len(paths))}
    return any(path.match(expansion) for path in paths for expansion in expansions)


def _find_group(pattern: re.Pattern[str], file: Path, root: Path) -> str | None:
    """Return the match in the file's name, or else in the shortest end of its path that has one."""
    parts = _absolute(file).parts
    longest = len(_paths_below(root, file)) + 1  # The set's own folder may name the group.
    for length in range(1, longest + 1):
        match = pattern.search("/".join(parts[-length:]))
        if match:
            captured = match.groups() or (match.group(),)
            return next((text for text in captured if text), None)
    return None


def _paths_below(root: Path, file: Path) -> list[Path]:
    """Return the file and the folders above it, except the root and the folders above that."""
    root = _absolute(root)
    file = _absolute(file)
    return [path for path in (file, *file.parents) if not root.is_relative_to(path)]


def _absolute(path: Path) -> Path:
    # Links are not resolved, since the patterns are written for the names that the user sees.
    return Path(os.path.normpath(path.absolute()))
