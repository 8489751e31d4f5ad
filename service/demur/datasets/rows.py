"""Split a table's file into rows of cells, whether it is a CSV, a list with spaces, or JSON."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from demur.datasets.walking import has_image_suffix
from demur.errors import DataError
from demur.system.text import read_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_JSON_SUFFIXES)
ROWS_SAMPLED = 100
CODE_FENCE = "```"

_DELIMITERS = ",;\t|"

CellTest = Callable[[str], bool]


class Row(NamedTuple):
    """The cells on one line of a table."""

    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        """Return the text in a column. It is empty if the row has no such column."""
        if column is None or column >= len(self.cells):
            return ""
        return self.cells[column]


def read_rows(path: Path, is_image: CellTest, exists: CellTest) -> tuple[list[Row], str]:
    """Return the rows that are not empty, and the delimiter. JSON's keys make a first row.

    Args:
        path: The file.
        is_image: Says whether a cell names an image, which shows what parts the cells.
        exists: Says whether there is such an image, which shows whether a space is in its name.

    Raises:
        DataError: The file cannot be read.
    """
    text = read_text(path)
    if not text.strip():
        raise DataError(f"{path} is empty: give it a row for each image, such as cats/1.jpg,cat.")
    if path.suffix.lower() in _JSON_SUFFIXES:
        return _json_rows(path, text), ""

    def score(delimiter: str) -> tuple[int, int]:
        """Count the image paths that a delimiter sets apart, and then the cells."""
        sample = islice(delimited_rows(text, delimiter), ROWS_SAMPLED)
        widths = [len(row.cells) for row in sample if any(map(is_image, row.cells))]
        return len(widths), min(widths, default=0)

    try:
        delimiter = max(_DELIMITERS, key=score)
        # Spaces are common within cells, so they part them only if nothing else does.
        if score(delimiter)[1] <= 1 and score(" ") > score(delimiter):
            return _spaced_rows(text, is_image, exists), " "
        return list(delimited_rows(text, delimiter)), delimiter
    except csv.Error as error:
        raise DataError(f"{path} is not a readable CSV file: {error}.") from error


def delimited_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows of a CSV that are not empty, or raise csv.Error."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for fields in reader:
        cells = [field.strip() for field in fields]
        if any(cells) and not cells[0].startswith(CODE_FENCE):
            yield Row(reader.line_num, cells)


def _spaced_rows(text: str, is_image: CellTest, exists: CellTest) -> list[Row]:
    """Return rows whose cells are parted by spaces, though a path or a label may hold some too."""
    rows = []
    for line, cells in delimited_rows(text, " "):
        words = [cell for cell in cells if cell]
        end = next((place for place, word in enumerate(words, 1) if is_image(word)), 0)
        whole_path = " ".join(words[:end])
        if end > 1 and exists(whole_path):
            words = [whole_path, *words[end:]]
        if not words[0].startswith("#") or exists(words[0]):
            rows.append(Row(line, words))

    if len({len(row.cells) for row in rows if is_image(row.cells[0])}) <= 1:
        return rows
    # Columns would be equally many in each row, so these are the words of a label.
    return [Row(line, [first, " ".join(rest)]) for line, (first, *rest) in rows]


def _json_rows(path: Path, text: str) -> list[Row]:
    records = _json_records(path, text)
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [Row(0, keys)]
    for line, record in records.items():
        rows.append(Row(line, [_as_cell(record.get(key)) for key in keys]))
    return rows


def _json_records(path: Path, text: str) -> dict[int, dict[str, object]]:
    """Return the objects by their lines, or by their places if the file is one list or map."""
    if path.suffix.lower() != ".json":
        lines = enumerate(text.split("\n"), 1)
        values = {line: _parse_json(path, part, line) for line, part in lines if part.strip()}
    else:
        document = _parse_json(path, text, 1)
        if isinstance(document, dict):
            document = _map_as_records(document)
        values = dict(enumerate(document if isinstance(document, list) else [document], 1))

    records = {}
    for line, value in values.items():
        if not isinstance(value, dict):
            raise DataError(
                f'{path} must hold an object for each image, such as {{"file_name": "1.jpg", '
                '"label": "cat"}.'
            )
        records[line] = value
    return records


def _map_as_records(document: dict[str, Any]) -> list[dict[str, object]]:
    """Read a map from paths to labels, or one from labels to lists of paths."""
    has_lists = all(isinstance(value, list) for value in document.values())
    if has_lists and not any(map(has_image_suffix, document)):
        paths = [(label, name) for label, names in document.items() for name in names]
        if any(has_image_suffix(str(name)) or "/" in str(name) for _, name in paths):
            return [{"path": name, "label": label} for label, name in paths]
    return [{"path": name, "label": label} for name, label in document.items()]


def _parse_json(path: Path, text: str, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(
            f"{path}, line {line}, is not valid JSON: {error.msg}. A .jsonl file holds one object "
            "a line, and a .json file holds one list of them."
        ) from error


def _as_cell(value: object) -> str:
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if value is None:
        return ""
    if isinstance(value, str):
        return value.strip()
    return json.dumps(value, ensure_ascii=False)
