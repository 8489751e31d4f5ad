"""Read a table's labels, from one column or from a column of 0 and 1 for each class."""

import logging
from pathlib import Path

from demur.datasets.cells import is_binary, is_true, refuse_several_labels, with_label
from demur.datasets.example import Example
from demur.datasets.labels import quote_some
from demur.datasets.rows import Row
from demur.datasets.selection import Exclusions
from demur.datasets.split_names import role_of
from demur.datasets.tables import LABEL_HEADINGS, Table
from demur.errors import DataError
from demur.system.spelling import option

# A table with these was written by --review-dir, whose other columns are for the reviewer.
_REVIEW_HEADINGS = frozenset({"familiarity", "reasons", "version"})
# Where no column has a label's own heading, the first of these to be found are taken.
_LIKELY_HEADINGS = (
    ("labelname", "categoryname", "diagnosis", "dx", "species", "breed"),
    ("classid", "labelid", "categoryid", "classindex", "labelindex", "classidx"),
)
_ROBOFLOW_NO_CLASS = "Unlabeled"
_BOX_COLUMNS = 4

log = logging.getLogger("demur")


def read_table(path: Path, exclusions: Exclusions) -> list[Example]:
    """Read a table of images, with their labels, groups and splits if it has those.

    Raises:
        DataError: The columns are ambiguous, or a row has no image or several labels.
    """
    table = Table(path, exclusions)
    class_columns = _one_hot_columns(table)
    label_column = None if class_columns else _label_column(table)
    examples = []
    for row in table.body:
        example = table.example_in(row)
        image = example.files[0]
        if class_columns:
            labels = _marked_classes(table, row, class_columns)
        else:
            labels = _labels_in(table, row, label_column)
        if len(labels) > 1 and not exclusions.leaves_out(image):
            raise DataError(
                f"{path}, line {row.line}: {image.name} has several labels, {labels}. Multi-label "
                "data is not supported yet: give each image one label, in a column headed "
                "`label`, and give any other column a heading."
            )
        examples.append(with_label(example, labels[0] if labels else ""))
    refuse_several_labels(examples)

    lists_splits = table.split is not None or role_of(path.stem) is not None
    if lists_splits and label_column is None and not class_columns:
        return _labelled_by_folder(path, examples)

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


def _labelled_by_folder(path: Path, examples: list[Example]) -> list[Example]:
    """Label a list such as train.txt, which only says which images of class folders it takes."""
    folders = [example.files[0].parent for example in examples]
    if len(set(folders)) < 2 or len({folder.parent for folder in folders}) > 1:
        return examples
    log.warning("%s has no labels, so the names of the images' folders are taken.", path)
    return [with_label(example, example.files[0].parent.name) for example in examples]


def _one_hot_columns(table: Table) -> list[int]:
    """Return the columns of the classes, if the table has one of 0 and 1 for each.

    Raises:
        DataError: It has such columns, and something else that could be a label.
    """
    if not table.header or table.all_headed(*LABEL_HEADINGS):
        return []
    others = set(table.others)
    # A column headed `no` may number the rows, or may be a class.
    columns = sorted(others.union(table.all_headed("no")))
    binary = [column for column in columns if all(map(is_binary, set(table.column(column))))]
    if len(binary) < 2:
        return []
    if not others.issubset(binary):
        column = min(others.difference(binary))
        row = next(row for row in table.body if not is_binary(row.cell(column)))
        raise DataError(
            f"{table.path} seems to have a column of 0 and 1 for each class, but line {row.line} "
            f"has {row.cells[column]!r} in column {column + 1}. Mend that cell or remove that "
            "column. If one column holds the labels, head it `label`. For numbers to predict, "
            f"use {option('task', 'regression')}."
        )
    return binary


def _marked_classes(table: Table, row: Row, columns: list[int]) -> list[str]:
    marked = [column for column in columns if is_true(row.cell(column))]
    names = [table.title(column) for column in marked]
    return [name for name in names if name != _ROBOFLOW_NO_CLASS]


def _labels_in(table: Table, row: Row, column: int | None) -> list[str]:
    """Return a row's label, with the cells after it if it is last and they have no heading."""
    is_last = column == len(table.header) - 1
    surplus = row.cells[len(table.header) :] if is_last else []
    return [row.cell(column), *filter(None, surplus)]


def _label_column(table: Table) -> int | None:
    """Return the column that is headed as labels, or else the only one that could hold them."""
    if table.all_headed("data") and table.all_headed("annotations"):
        raise DataError(f"{table.path} is Label Studio's full export: export it as CSV instead.")
    if table.headed("split") in table.others:
        cells = set(table.column(table.all_headed("split")[0]))
        raise DataError(
            f"{table.path}: the column `split` holds {quote_some(cells)}, which does not say what "
            "each row is for. Write train, val or test there, or rename the column to use all rows."
        )
    headed = table.all_headed("label") or table.all_headed(*LABEL_HEADINGS)
    candidates = headed or _likely_label_columns(table)
    if not candidates:
        return None
    if len(candidates) > 1:
        titles = [table.title(column) for column in candidates]
        raise DataError(
            f"{table.path}: any of the columns {titles} could hold the labels: give it a header "
            "that calls just one of them `label`. For numbers to predict, use "
            f"{option('task', 'regression')}."
        )

    chosen = candidates[0]
    if table.header and not headed:
        log.warning("%s: the column %r is taken for the labels.", table.path, table.title(chosen))
    unused = [table.title(column) for column in table.others if column != chosen]
    if unused and table.header and not _REVIEW_HEADINGS.issubset(table.header):
        log.warning(
            "%s: the columns %s are not used; only `group` ties images together.",
            table.path,
            unused,
        )
    return chosen


def _likely_label_columns(table: Table) -> list[int]:
    """Return the columns that could hold the labels, where none is headed so."""
    for headings in _LIKELY_HEADINGS:
        columns = table.all_headed(*headings)
        if columns:
            return columns
    # In Tiny ImageNet, a bounding box follows the label.
    columns = table.others
    numeric = [column for column in columns if all(map(str.isdecimal, table.column(column)))]
    if len(numeric) == _BOX_COLUMNS and numeric == columns[1:]:
        return columns[:1]
    return columns
