"""Users' text, on its way in and out."""

from pathlib import Path

from demur.errors import DataError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text: save it as UTF-8 (or CSV UTF-8).") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def read_lines(path: Path) -> list[str]:
    """Without blank ones, or spaces at their ends."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def printable(line: str) -> str:
    """File names and labels must not steer the terminal, or forge a line in a log."""
    if line.isprintable():
        return line
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def spreadsheet_safe(cell: str) -> str:
    """An apostrophe keeps text from being run as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
