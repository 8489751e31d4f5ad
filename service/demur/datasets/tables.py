"""Read sets that are kept as a CSV of paths, labels and groups."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from demur.datasets.cells import is_missing, refuse_several_labels, with_label
from demur.datasets.example import IMAGE_SUFFIXES, Example
from demur.errors import DataError
from demur.system.spelling import option
from demur.system.text import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

_PATH_HEADINGS = ("path", "file", "filename", "filepath", "image")
_LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")
_GROUP_HEADINGS = ("group", "groups", "groupid", "groupname")
_ROW_NUMBER_HEADINGS = ("", "id", "imageid", "index", "no", "row", "unnamed0")
# A table with these was written by --review-dir, whose other columns are for the reviewer.
_REVIEW_HEADINGS = frozenset({"familiarity", "reasons", "version"})
_DELIMITERS = ",;\t|"
_ROWS_SAMPLED = 100

log = logging.getLogger("demur")


class Row(NamedTuple):
    """The cells on one line of a table."""

    line: int
    cells: list[str]


class Table:
    """A CSV with a column of image paths, which start from the table's folder.

    A header is needed only to tell further columns apart. Columns are counted from 0.

    Attributes:
        header: The headings, or an empty list if there are none.
        body: The rows below the header, without empty ones and repeats of the header.
        file: The column of image paths.
        group: The column of groups, if there is one.
        filled: The columns that hold anything, except those that number the rows.

    Raises:
        DataError: The file cannot be read, or has no one column of image paths.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path)
        try:
            self.delimiter = _detect_delimiter(text)
            rows = list(_parse(text, self.delimiter))
        except csv.Error as error:
            raise DataError(f"{path} is not a readable CSV file: {error}.") from error

        first_image = next((index for index, row in enumerate(rows) if _has_image(row)), None)
        if first_image is None:
            raise DataError(f"{path} has no column of image paths, such as cats/1.jpg.")
        start = _start_of_body(rows, first_image)
        self.header = rows[start - 1].cells if start > 0 else []
        self.body = [row for row in rows[start:] if row.cells != self.header]

        self.file = self._image_column(rows[first_image])
        self.group = self.headed(*_GROUP_HEADINGS)
        self.filled = self._filled_columns()

    def all_headed(self, *names: str) -> list[int]:
        """Return the columns with any of these headings, whatever their case and punctuation."""
        wanted = {_normalised(name) for name in names}
        return [column for column, cell in enumerate(self.header) if _normalised(cell) in wanted]

    def headed(self, *names: str) -> int | None:
        """Return the first column with any of these headings, if there is one."""
        columns = self.all_headed(*names)
        return columns[0] if columns else None

    def cell(self, cells: list[str], column: int | None) -> str:
        """Return a row's text in a column. It is empty if the row has no such column."""
        if column is None or column >= len(cells):
            return ""
        return cells[column]

    def group_in(self, row: Row) -> str | None:
        """Return a row's group, if it has one."""
        group = self.cell(row.cells, self.group)
        return None if is_missing(group) else group

    def image_in(self, row: Row, column: int) -> Path:
        """Return the image file in a row's cell, or raise a DataError if the cell names none."""
        name = self.cell(row.cells, column)
        if not _is_image_name(name):
            raise DataError(
                f"{self.path}, line {row.line}: column {column + 1} names no image file."
            )
        return self.beside(name)

    def beside(self, name: str) -> Path:
        """Return the file that a path in the table leads to. It may be written as on Windows."""
        return self.path.parent / name.replace("\\", "/")

    def _image_column(self, row: Row) -> int:
        columns = [column for column, cell in enumerate(row.cells) if _is_image_name(cell)]
        if len(columns) == 1:
            return columns[0]
        column = self.headed("path")
        if column is None:
            raise DataError(
                f"{self.path} has several columns of images: head the one to use `path`."
            )
        return column

    def _filled_columns(self) -> set[int]:
        filled: set[int] = set()
        for row in self.body:
            filled.update(column for column, cell in enumerate(row.cells) if cell)
        return filled - set(self.all_headed(*_ROW_NUMBER_HEADINGS))


def read_table(path: Path) -> list[Example]:
    """Read a table of images, with their labels and groups if it has those.

    Raises:
        DataError: The columns are ambiguous, or a row has no image or several labels.
    """
    table = Table(path)
    column = _label_column(table)
    examples = [_labelled_example(table, row, column) for row in table.body]
    refuse_several_labels(examples)

    marks = [example.missing_mark for example in examples if example.missing_mark]
    if marks:
        log.warning(
            "%s: %d labels, such as %r, are taken as empty, unless the model or %s names such a "
            "class.",
            path,
            len(marks),
            marks[0],
            option("labels"),
        )
    return examples


def _labelled_example(table: Table, row: Row, column: int | None) -> Example:
    image = table.image_in(row, table.file)
    last_column = len(table.header) - 1
    if column == last_column and any(row.cells[last_column + 1 :]):
        raise DataError(
            f"{table.path}, line {row.line}: {image.name} has several labels, "
            f"{row.cells[last_column:]}. Multi-label data is not supported yet: give each image "
            "one label, and give any other column a heading."
        )
    example = Example(str(image), image, group=table.group_in(row))
    return with_label(example, table.cell(row.cells, column))


def _label_column(table: Table) -> int | None:
    """Return the column that is headed as labels, or else the only one that could hold them."""
    headed = table.all_headed(*_LABEL_HEADINGS)
    others = sorted(table.filled - {table.file, table.group})
    candidates = headed or others
    if not candidates:
        return None
    if len(candidates) > 1:
        numbers = [column + 1 for column in candidates]
        raise DataError(
            f"{table.path}: any of the columns {numbers} could hold the labels: add a header "
            "that calls just one of them `label`. For numbers to predict, use "
            f"{option('task', 'regression')}."
        )

    chosen = candidates[0]
    if table.header and not headed:
        heading = table.cell(table.header, chosen)
        log.warning("%s: the column %r is taken for the labels.", table.path, heading)
    unused = [
        heading
        for column, heading in enumerate(table.header)
        if column in others and column != chosen
    ]
    if unused and not _REVIEW_HEADINGS.issubset(table.header):
        log.warning(
            "%s: the columns %s are not used; only `group` ties images together.",
            table.path,
            unused,
        )
    return chosen


def _detect_delimiter(text: str) -> str:
    """Return the delimiter that sets the most image paths apart, and then the most cells."""

    def score(delimiter: str) -> tuple[int, int]:
        sample = islice(_parse(text, delimiter), _ROWS_SAMPLED)
        widths = [len(row.cells) for row in sample if _has_image(row)]
        return len(widths), min(widths, default=0)

    return max(_DELIMITERS, key=score)


def _parse(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for fields in reader:
        cells = [field.strip() for field in fields]
        if any(cells):
            yield Row(reader.line_num, cells)


def _start_of_body(rows: list[Row], first_image: int) -> int:
    # Rows between a plain header and the first image are data, and must not vanish.
    for index in reversed(range(first_image)):
        headings = {_normalised(cell) for cell in rows[index].cells}
        if not headings.isdisjoint(_PATH_HEADINGS + _LABEL_HEADINGS):
            return index + 1
    return first_image


def _normalised(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _has_image(row: Row) -> bool:
    return any(_is_image_name(cell) for cell in row.cells)


def _is_image_name(cell: str) -> bool:
    _, dot, extension = cell.rpartition(".")
    return dot + extension.lower() in IMAGE_SUFFIXES
