"""Sets kept as a CSV of paths, labels and groups."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from demur.errors import DataError
from demur.images.example import Example
from demur.images.folders import IMAGE_SUFFIXES
from demur.text import read_text

_LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")
_GROUP_HEADINGS = ("group", "groups", "groupid", "groupname")
_DELIMITERS = ",;\t|"

Row = tuple[int, list[str]]
"""A line number and the cells on it."""

log = logging.getLogger("demur")


def read_table(path: Path) -> list[Example]:
    """Paths are relative to the table. A header is needed only to tell further columns apart."""
    rows = _rows(path)
    first = next((index for index, (_, cells) in enumerate(rows) if _names_images(cells)), None)
    if first is None:
        raise DataError(f"{path} has no column of image paths, such as cats/1.jpg.")
    header, body = rows[first - 1][1] if first else [], rows[first:]
    file, label, group = _columns(path, header, body)
    examples, folder = [], path.parent
    for line, cells in body:
        if cells == header:
            continue
        values = dict(enumerate(cells))
        if not _names_images([values.get(file, "")]):
            raise DataError(f"{path}, line {line}: column {file + 1} names no image file.")
        image = folder / values[file].replace("\\", "/")
        labelled = None if label is None else values.get(label) or None
        grouped = None if group is None else values.get(group) or None
        examples.append(Example(str(image), image, labelled, grouped))
    return examples


def _rows(path: Path) -> list[Row]:
    """The non-empty rows, split at the delimiter that sets the most image paths apart."""
    text = read_text(path)

    def split(delimiter: str) -> Iterator[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        return ((line, cells) for line, cells in rows if any(cells))

    def merit(delimiter: str) -> tuple[int, int]:
        widths = [len(cells) for _, cells in islice(split(delimiter), 100) if _names_images(cells)]
        return len(widths), min(widths, default=0)

    try:
        return list(split(max(_DELIMITERS, key=merit)))
    except csv.Error as error:
        raise DataError(f"{path} is not a readable CSV file: {error}.") from None


def _columns(path: Path, header: list[str], body: list[Row]) -> tuple[int, int | None, int | None]:
    """Where the path, the label and the group are."""
    headings = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    files = [column for column, cell in enumerate(body[0][1]) if _names_images([cell])]
    if len(files) > 1 and "path" not in headings:
        raise DataError(f"{path} has several columns of images: head the one to use `path`.")
    file = headings.index("path") if len(files) > 1 else files[0]
    group = next((c for c, heading in enumerate(headings) if heading in _GROUP_HEADINGS), None)
    filled = {column for _, cells in body for column, cell in enumerate(cells) if cell}
    labels = [column for column, heading in enumerate(headings) if heading in _LABEL_HEADINGS]
    labels = labels or sorted(filled - {file, group})
    if len(labels) > 1:
        raise DataError(
            f"{path}: any of the columns {[column + 1 for column in labels]} could hold the "
            "labels: add a header that calls just one of them `label`."
        )
    if unused := [header[c] for c in sorted(filled - {file, group, *labels}) if c < len(header)]:
        log.warning(
            "%s: the columns %s are not used; only `group` ties images together.", path, unused
        )
    return file, labels[0] if labels else None, group


def _names_images(cells: list[str]) -> bool:
    return any(cell[cell.rfind(".") :].lower() in IMAGE_SUFFIXES for cell in cells)
