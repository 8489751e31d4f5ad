"""A table of the review folder, which an older release or a person may also have written to."""

import codecs
import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

from demur.system.atomic import atomic_file

_DELIMITERS = ",;\t|"
_TAIL_BYTES = 4096

Row = dict[str, str]


class ReviewTable:
    """A CSV file whose new rows follow its own header and delimiter.

    The caller must hold the folder's lock for as long as it uses the table.

    Raises:
        ValueError: The file has a header without the column `path`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        first_line = _read_first_line(path)
        self._delimiter = max(_DELIMITERS, key=first_line.count)
        lines = self._parse(first_line)
        self._header = lines[0] if lines else []
        if self._header and "path" not in self._header:
            raise ValueError(f"{path} has no column `path`.")

    def rows_of(self, image: str) -> list[Row]:
        """Return the whole rows that name an image, found without parsing the others."""
        if not self._header:
            return []
        content = self._path.read_bytes()
        needle = image.encode()
        lines = []
        position = content.find(needle)
        while position >= 0:
            start = content.rfind(b"\n", 0, position) + 1
            end = content.find(b"\n", position)
            if end < 0:
                end = len(content)
            lines += self._parse(_decode(content[start:end]))
            position = content.find(needle, end)
        rows = [dict(zip(self._header, cells, strict=False)) for cells in lines]
        return [row for row in rows if row.get("path") == image and not self._is_cut(row)]

    def append(self, row: Row) -> None:
        """Add a whole row, or raise OSError and add nothing."""
        if not self._header:
            self._rewrite([list(row), list(row.values())])
            return
        self._end_last_line()
        new_columns = [name for name in row if row[name] and name not in self._header]
        header = self._header + new_columns
        cells = [row.get(name, "") for name in header]
        if new_columns:
            _, *earlier = self._parse(_decode(self._path.read_bytes()))
            padded = [old + [""] * (len(header) - len(old)) for old in earlier]
            self._rewrite([header, *padded, cells])
        else:
            self._extend(self._format([cells]))

    def _end_last_line(self) -> None:
        """Drop a half row that a full disk left, and end a whole one that an editor left open."""
        size = self._path.stat().st_size
        with self._path.open("rb") as file:
            file.seek(max(0, size - _TAIL_BYTES))
            _, _, last_line = file.read().rpartition(b"\n")
        if not last_line:
            return
        lines = self._parse(_decode(last_line))
        row = dict(zip(self._header, lines[0], strict=False))
        is_one_row = len(last_line) < _TAIL_BYTES and len(lines) == 1
        if is_one_row and self._is_cut(row):
            os.truncate(self._path, size - len(last_line))
        elif last_line.endswith(b"\r"):
            self._extend(b"\n")
        else:
            self._extend(b"\r\n")

    def _is_cut(self, row: Row) -> bool:
        """Return whether a row lacks its end. One that a person has labelled never does."""
        if row.get("label"):
            return False
        return "request_id" in self._header and "request_id" not in row

    def _extend(self, content: bytes) -> None:
        size = self._path.stat().st_size
        try:
            with self._path.open("ab") as file:
                file.write(content)
        except OSError:
            os.truncate(self._path, size)
            raise

    def _rewrite(self, lines: list[list[str]]) -> None:
        with atomic_file(self._path) as temporary:
            # With a byte order mark, spreadsheets read the file as UTF-8.
            temporary.write_bytes(codecs.BOM_UTF8 + self._format(lines))

    def _parse(self, text: str) -> list[list[str]]:
        return list(csv.reader(io.StringIO(text, newline=""), delimiter=self._delimiter))

    def _format(self, lines: Iterable[list[str]]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter).writerows(lines)
        return text.getvalue().encode("utf-8", "surrogateescape")


def _read_first_line(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        line = file.readline()
    if b"\n" not in line and b"\r" not in line:
        return ""  # A full disk cut the header short, so there are no rows.
    return _decode(line)


def _decode(content: bytes) -> str:
    # What a spreadsheet saved in another encoding is written back unchanged.
    return content.decode("utf-8-sig", "surrogateescape")
