"""What --exclude and --group-by make of a file's path.

Both read a path from its end, so that they mean the same whether a file is reached through its
folder, through a folder above, or through a table.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path


def is_excluded(file: Path, root: Path, globs: Sequence[str]) -> bool:
    """Whether a glob matches the file, or a folder between the set's `root` and the file."""
    if not globs:
        return False
    places = _places_below(file, root)
    # Path.match takes ** for a single folder.
    patterns = {
        glob.replace("/**/", "/" + "*/" * depth) for glob in globs for depth in range(len(places))
    }
    return any(place.match(pattern) for place in places for pattern in patterns)


def group_of(file: Path, root: Path, pattern: re.Pattern[str]) -> str | None:
    """The match in the file's name, or else in the shortest end of its path that has one."""
    parts = _absolute(file).parts
    longest = len(_places_below(file, root)) + 1  # The set's own folder may name the group.
    for length in range(1, longest + 1):
        match = pattern.search("/".join(parts[-length:]))
        if match:
            captured = match.groups() or (match[0],)
            return next(filter(None, captured), None)
    return None


def _places_below(file: Path, root: Path) -> list[Path]:
    file = _absolute(file)
    root = _absolute(root)
    return [place for place in (file, *file.parents) if not root.is_relative_to(place)]


def _absolute(path: Path) -> Path:
    """Links are not resolved, since the patterns are written for the names that the user sees."""
    return Path(os.path.normpath(path.absolute()))
