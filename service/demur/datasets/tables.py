"""Sets kept as a CSV of paths, labels and groups."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from demur.datasets.cells import is_missing, refuse_several_labels, with_label
from demur.datasets.example import IMAGE_SUFFIXES, Example
from demur.errors import DataError
from demur.system.text import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

_LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")
_GROUP_HEADINGS = ("group", "groups", "groupid", "groupname")
_ROW_NUMBER_HEADINGS = ("", "id", "imageid", "index", "no", "row", "unnamed0")
_HEADINGS = frozenset({"path", "file", "filename", "filepath", "image", *_LABEL_HEADINGS})
# A table with these was written by --review-dir, whose other columns are for the reviewer.
_REVIEW_HEADINGS = frozenset({"familiarity", "reasons", "version"})
_DELIMITERS = ",;\t|"

Row = tuple[int, list[str]]
"""A line number and the cells on it."""

log = logging.getLogger("demur")


class Table:
    """Paths are relative to the table. A header is needed only to tell further columns apart."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.delimiter, rows = _rows(path)
        first = next((index for index, (_, cells) in enumerate(rows) if _names_images(cells)), None)
        if first is None:
            raise DataError(f"{path} has no column of image paths, such as cats/1.jpg.")
        example = rows[first][1]
        # Rows between a plain header and the first image are data, and must not vanish.
        headers = [n for n in range(first) if _HEADINGS.intersection(map(_plain, rows[n][1]))]
        first = headers[-1] + 1 if headers else first
        self.header = rows[first - 1][1] if first else []
        self.body = [(line, cells) for line, cells in rows[first:] if cells != self.header]
        filled = {c for _, cells in self.body for c, cell in enumerate(cells) if cell}
        self.filled = filled - set(self.all_headed(*_ROW_NUMBER_HEADINGS))
        self.group = self.headed(*_GROUP_HEADINGS)
        files = [column for column, cell in enumerate(example) if _names_images([cell])]
        if (file := self.headed("path") if len(files) > 1 else files[0]) is None:
            raise DataError(f"{path} has several columns of images: head the one to use `path`.")
        self.file = file

    def all_headed(self, *names: str) -> list[int]:
        wanted = set(map(_plain, names))
        return [column for column, cell in enumerate(self.header) if _plain(cell) in wanted]

    def headed(self, *names: str) -> int | None:
        return next(iter(self.all_headed(*names)), None)

    def cell(self, cells: list[str], column: int | None) -> str:
        return cells[column] if column is not None and column < len(cells) else ""

    def group_in(self, cells: list[str]) -> str | None:
        group = self.cell(cells, self.group)
        return None if is_missing(group) else group

    def beside(self, name: str) -> Path:
        return self.path.parent / name.replace("\\", "/")

    def image(self, line: int, cells: list[str], column: int) -> Path:
        if not _names_images([name := self.cell(cells, column)]):
            raise DataError(f"{self.path}, line {line}: column {column + 1} names no image file.")
        return self.beside(name)


def read_table(path: Path) -> list[Example]:
    table = Table(path)
    column = _label_column(table)
    examples = []
    for line, cells in table.body:
        image = table.image(line, cells, table.file)
        if column == len(table.header) - 1 and any(cells[column + 1 :]):
            raise DataError(
                f"{path}, line {line}: {image.name} has several labels, {cells[column:]}. "
                "Multi-label data is not supported yet: give each image one label, and give any "
                "other column a heading."
            )
        example = Example(str(image), image, group=table.group_in(cells))
        examples.append(with_label(example, table.cell(cells, column)))
    refuse_several_labels(examples)
    marks = [example.missing_mark for example in examples if example.missing_mark]
    if marks:
        log.warning(
            "%s: %d labels, such as %r, are taken as empty, unless the model or --labels names "
            "such a class.",
            path,
            len(marks),
            marks[0],
        )
    return examples


def _rows(path: Path) -> tuple[str, list[Row]]:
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
        delimiter = max(_DELIMITERS, key=merit)
        return delimiter, list(split(delimiter))
    except csv.Error as error:
        raise DataError(f"{path} is not a readable CSV file: {error}.") from None


def _label_column(table: Table) -> int | None:
    others, header = sorted(table.filled - {table.file, table.group}), table.header
    labels = table.all_headed(*_LABEL_HEADINGS) or others
    if len(labels) > 1:
        raise DataError(
            f"{table.path}: any of the columns {[column + 1 for column in labels]} could hold the "
            "labels: add a header that calls just one of them `label`. For numbers to predict, "
            "use --task regression."
        )
    if labels and not table.all_headed(*_LABEL_HEADINGS) and header:
        log.warning(
            "%s: the column %r is taken for the labels.", table.path, table.cell(header, *labels)
        )
    unused = [header[c] for c in others if c not in labels and c < len(header)]
    if unused and not _REVIEW_HEADINGS.issubset(header):
        log.warning(
            "%s: the columns %s are not used; only `group` ties images together.",
            table.path,
            unused,
        )
    return labels[0] if labels else None


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _names_images(cells: list[str]) -> bool:
    return any(cell[cell.rfind(".") :].lower() in IMAGE_SUFFIXES for cell in cells)
