"""Read users' text files, and make users' text safe to write out."""

from collections.abc import Sequence
from decimal import ROUND_CEILING, Context
from pathlib import Path

from demur.errors import DataError

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, without its byte order mark if it has one.

    Raises:
        DataError: The file cannot be read, or is not UTF-8.
    """
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text: save it as UTF-8 (or CSV UTF-8).") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def read_lines(path: Path) -> list[str]:
    """Return the lines of a text file that are not blank, without the spaces at their ends."""
    lines = [line.strip() for line in read_text(path).splitlines()]
    return [line for line in lines if line]


def printable(line: str) -> str:
    """Escape the characters that cannot be printed.

    File names and labels must not steer the terminal, or forge a line in a log.
    """
    if line.isprintable():
        return line
    return "".join(map(_escape_unprintable, line))


def _escape_unprintable(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode("ascii")


def spreadsheet_safe(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if cell.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell


def percent(share: float | None) -> str:
    """Write a share as a percentage, and an unknown one as a dash."""
    return "–" if share is None else f"{share:.2%}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows for a terminal, with the first column to the left and the rest to the right."""
    first_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for first, *others in rows:
        cells = [first.ljust(first_width), *map(str.rjust, others, widths)]
        lines.append(printable("  ".join(cells).rstrip()))
    return "\n".join(lines)


def percent_at_least(share: float) -> str:
    """Write a share as a percentage of two figures, rounded up so that it can be asked for."""
    rounded = Context(prec=2, rounding=ROUND_CEILING).create_decimal(f"{100 * share:.9f}")
    return f"{rounded.normalize():f}%"
