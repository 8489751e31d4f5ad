"""Find a table's header, and its columns of images, groups and splits."""

import re
from functools import cached_property
from pathlib import Path

from demur.datasets.cells import is_missing, is_true
from demur.datasets.example import Example
from demur.datasets.locating import ImageFinder, is_file, without_query
from demur.datasets.rows import ROWS_SAMPLED, CellTest, Row, read_rows
from demur.datasets.selection import Exclusions
from demur.datasets.split_names import UNASSIGNED, role_of, splits_among
from demur.datasets.walking import entries, has_image_suffix
from demur.errors import DataError

LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "choice")

_PATH_HEADINGS = ("path", "file", "filename", "filepath", "image")
_ID_HEADINGS = ("imageid", "imagename", "imgid", "idcode", "id")
_GROUP_HEADINGS = ("group", "groups", "groupid", "groupname")
_SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "partition", "usage")
_MOST_SPLITS = 10
# The headings of columns of true and false, such as fastai's, with the splits that those mean.
_SPLIT_FLAGS = {
    "isvalid": ("validation", "training"),
    "istest": ("test", "training"),
    "istrain": ("training", "test"),
}
_ROW_NUMBER_HEADINGS = ("", "index", "no", "row", "unnamed0")
_LABEL_STUDIO_HEADINGS = ("annotationid", "annotator", "createdat", "updatedat", "leadtime")


class Table:
    """A table with a column that names images.

    A header is needed only to tell further columns apart. Columns are counted from 0.

    Args:
        path: The file.
        exclusions: They settle which of several images with one name is meant.

    Attributes:
        header: The headings, or an empty list if there are none.
        body: The rows below the header, without empty ones and repeats of the header.
        file: The column of images.
        group: The column of groups, if there is one.

    Raises:
        DataError: The file cannot be read, or has no one column of images.
    """

    def __init__(self, path: Path, exclusions: Exclusions | None = None) -> None:
        self.path = path
        self._finder = ImageFinder(path, exclusions)
        self._files: dict[int, dict[str, Path]] = {}

        # Only the images themselves can show which cells are ids without a suffix.
        for is_image in (_is_image_name, self._finder.knows):
            rows, self.delimiter = read_rows(path, is_image, self._finder.knows)
            first_image = _first_with_image(rows, is_image)
            if first_image is not None:
                break
        else:
            raise DataError(_no_images_message(path))
        self._has_suffixes = is_image is _is_image_name

        start = _start_of_body(rows, first_image)
        self.header = rows[start - 1].cells if start > 0 else []
        self.body = [row for row in rows[start:] if row.cells != self.header]
        if self._has_suffixes:
            self.file = self._path_column(rows[first_image])
        else:
            self.file = self._id_column()
        self.group = self.headed(*_GROUP_HEADINGS)

    @cached_property
    def split(self) -> int | None:
        """The column that says which rows are for training, validation and testing, if any does."""
        for column in sorted(self._filled - set(self.all_headed(*LABEL_HEADINGS))):
            names = set(self.column(column)) - {""}
            if len(names) > _MOST_SPLITS:
                continue
            if column in self.all_headed(*_SPLIT_HEADINGS) and any(map(role_of, names)):
                return column
            # Under any other heading, one name such as `train` is a class.
            if len(splits_among(names)) > max(1, len(names) / 2):
                return column
        return self.headed(*_SPLIT_FLAGS)

    @property
    def others(self) -> list[int]:
        """The columns that could hold labels or targets, in order."""
        return sorted(self._filled - {self.split})

    @cached_property
    def _filled(self) -> set[int]:
        """The columns that hold anything but images, groups, row numbers and a tool's records."""
        filled: set[int] = set()
        for row in self.body:
            filled.update(column for column, cell in enumerate(row.cells) if cell)
        ignored = self.all_headed(*_ROW_NUMBER_HEADINGS, *_ID_HEADINGS)
        if self.all_headed("annotation_id"):
            ignored += self.all_headed(*_LABEL_STUDIO_HEADINGS, "agreement")
        return filled - {self.file, self.group, *ignored}

    def all_headed(self, *names: str) -> list[int]:
        """Return the columns with any of these headings, whatever their case and punctuation."""
        wanted = {_normalised(name) for name in names}
        return [column for column, cell in enumerate(self.header) if _normalised(cell) in wanted]

    def headed(self, *names: str) -> int | None:
        """Return the first column with any of these headings, if there is one."""
        columns = self.all_headed(*names)
        return columns[0] if columns else None

    def title(self, column: int) -> str:
        """Return a column's heading, or its place if it has none."""
        return Row(0, self.header).cell(column) or f"column {column + 1}"

    def column(self, column: int) -> list[str]:
        """Return each row's text in a column."""
        return [row.cell(column) for row in self.body]

    def example_in(self, row: Row) -> Example:
        """Return a row's image, with its group and its split. It raises as `image_in` does."""
        image = self.image_in(row, self.file)
        group = None if is_missing(row.cell(self.group)) else row.cell(self.group)
        return Example(str(image), image, group=group, split=self._split_in(row))

    def image_in(self, row: Row, column: int) -> Path:
        """Return the image file in a row's cell.

        Raises:
            DataError: The cell names no image, or could name several.
        """
        if column not in self._files:
            self._files[column] = self._finder.find(self.column(column))
        name = row.cell(column)
        file = self._files[column][name]
        lacks_suffix = self._has_suffixes and not _is_image_name(name)
        if not name or (lacks_suffix and not is_file(file)):
            raise DataError(
                f"{self.path}, line {row.line}: column {column + 1} names no image file. Give "
                "that row an image's path, or remove it."
            )
        return file

    def beside(self, name: str) -> Path:
        """Return the file that a path in the table leads to. It may be written as on Windows."""
        return self._finder.direct(name)

    def _split_in(self, row: Row) -> str | None:
        if self.split is None:
            return None
        cell = row.cell(self.split)
        heading = _normalised(self.title(self.split))
        if heading in _SPLIT_FLAGS:
            if_true, if_false = _SPLIT_FLAGS[heading]
            return if_true if is_true(cell) else if_false
        return role_of(cell) or UNASSIGNED

    def _path_column(self, row: Row) -> int:
        columns = [column for column, cell in enumerate(row.cells) if _is_image_name(cell)]
        if len(columns) == 1:
            return columns[0]
        column = self.headed("path")
        if column is not None:
            return column
        headed = set(columns).intersection(self.all_headed(*_PATH_HEADINGS))
        if len(headed) == 1:
            return headed.pop()
        raise DataError(f"{self.path} has several columns of images: head the one to use `path`.")

    def _id_column(self) -> int:
        """Return the column that names most images. Labels and row numbers may name a few too."""
        sample = self.body[:ROWS_SAMPLED]
        named = self.all_headed(*_PATH_HEADINGS, *_ID_HEADINGS)
        unlikely = self.all_headed(*_ROW_NUMBER_HEADINGS, *LABEL_HEADINGS)
        ranks = {}
        for column in range(max(len(row.cells) for row in sample)):
            cells = {row.cell(column) for row in sample}
            known = [cell for cell in cells if self._finder.knows(cell)]
            if known and column not in unlikely:
                ranks[column] = (column in named, len(known))
        if not ranks:
            raise DataError(_no_images_message(self.path))
        return max(ranks, key=lambda column: ranks[column])


def _no_images_message(path: Path) -> str:
    message = (
        f"{path} has no column of image paths, such as cats/1.jpg, and no column of the names of "
        "images in or below its folder. "
    )
    archives = [file for file in entries(path.parent) if file.suffix.lower() == ".zip"]
    if archives:
        return message + f"If the images are in {archives[-1].name}, unpack it there."
    return message + "Add such a column, or put the images there."


def _first_with_image(rows: list[Row], is_image: CellTest) -> int | None:
    for index, row in enumerate(rows):
        if not _is_header(row) and any(map(is_image, row.cells)):
            return index
    return None


def _start_of_body(rows: list[Row], first_image: int) -> int:
    # Rows between a plain header and the first image are data, and must not vanish.
    for index in reversed(range(first_image)):
        if _is_header(rows[index]):
            return index + 1
    return first_image


def _is_header(row: Row) -> bool:
    if any(map(_is_image_name, row.cells)):
        return False
    headings = {_normalised(cell) for cell in row.cells}
    return not headings.isdisjoint(_PATH_HEADINGS + _ID_HEADINGS + LABEL_HEADINGS)


def _normalised(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _is_image_name(cell: str) -> bool:
    return has_image_suffix(without_query(cell))
