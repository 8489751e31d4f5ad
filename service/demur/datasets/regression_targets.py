"""Read sets for regression, whose examples have numbers for a target, and one or two frames."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.datasets.arrays import load_npz
from demur.datasets.cells import is_missing
from demur.datasets.example import Example, Target
from demur.datasets.joining import Data
from demur.datasets.labels import FOREIGN, as_label, quote_some
from demur.datasets.rows import TABLE_SUFFIXES, Row
from demur.datasets.selection import EVERYTHING, Exclusions, Selection
from demur.datasets.sets import open_with, read_file
from demur.datasets.tables import Table
from demur.errors import DataError
from demur.images.sources import is_image_shape
from demur.system.spelling import option

_TARGET_SUFFIXES = (".npy", ".flo")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")

# A Middlebury flow file holds this signature, its width and height, and then the vectors.
_FLO_SIGNATURE = b"PIEH"
_FLO_HEADER_BYTES = 12
_FLO_UNKNOWN = 1e9


def open_regression_set(
    data: Data, columns: Sequence[str] | None = (), selection: Selection = EVERYTHING
) -> list[Example]:
    """List a regression set's images, with their targets. IDX files have no targets.

    A table's row with `(foreign)` in a target's cell gets that label, and no target.

    Args:
        data: One set or several, as for `open_set`.
        columns: The headings of a table's targets, in the order of the network's outputs. If it
            is empty they are inferred, and if it is None a table's targets are not read.
        selection: The files to leave out, and how to find groups in the paths.

    Raises:
        DataError: A set cannot be opened, or its targets are ambiguous or are not numbers.
    """
    headings = [columns] if isinstance(columns, str) else columns

    def read(path: Path, exclusions: Exclusions) -> list[Example]:
        suffix = path.suffix.lower()
        if suffix in TABLE_SUFFIXES:
            return _read_table(Table(path, exclusions), headings)
        if suffix == ".npz":
            return _read_npz(path)
        return read_file(path, exclusions)

    return open_with(read, data, selection)


def target_of(example: Example, shape: Sequence[int]) -> NDArray[np.float32]:
    """Return an example's target in the shape of the network's output, with NaN where unknown.

    Raises:
        DataError: The target's file cannot be read, or the target has another shape.
    """
    if example.target is None:
        return np.full(shape, np.nan, np.float32)
    if isinstance(example.target, Path):
        values = _read_target_file(example.target)
    else:
        values = np.asarray(example.target, np.float32)

    if values.ndim == 3 and values.shape != tuple(shape):
        values = values.transpose(2, 0, 1)  # Flow and depth are usually kept with channels last.
    squeezed_shape = tuple(length for length in shape if length > 1)
    if values.squeeze().shape != squeezed_shape:
        raise DataError(
            f"The target of {example.name} has {values.size:,} values, shaped {values.shape}, but "
            f"the network's output is shaped {tuple(shape)}. Give a {option('target')} for each."
        )
    return np.where(np.isfinite(values), values, np.nan).reshape(shape)


def _read_target_file(path: Path) -> NDArray[np.float32]:
    try:
        if path.suffix.lower() == ".npy":
            return np.asarray(np.load(path, allow_pickle=False), np.float32)
        return _parse_flo(path.read_bytes())
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"Cannot read the target {path}: {error}") from error


def _parse_flo(data: bytes) -> NDArray[np.float32]:
    if not data.startswith(_FLO_SIGNATURE):
        raise ValueError("it does not begin as a Middlebury flow file does")
    width, height = np.frombuffer(data, "<i4", count=2, offset=len(_FLO_SIGNATURE))
    flow = np.frombuffer(data, "<f4", offset=_FLO_HEADER_BYTES).reshape(height, width, 2)
    return np.where(np.abs(flow) < _FLO_UNKNOWN, flow, np.float32("nan"))


def _read_npz(path: Path) -> list[Example]:
    images, stored = load_npz(path, "targets", "labels")
    try:
        targets = [None] * len(images) if stored is None else stored.astype(np.float32)
    except (ValueError, TypeError) as error:
        raise DataError(f"The targets in {path} must be numbers: {error}.") from error

    paired = images.ndim >= 4 and images.shape[1] == 2
    frame_shape = images.shape[2:] if paired else images.shape[1:]
    if images.dtype != np.uint8 or not is_image_shape(frame_shape):
        raise DataError(
            f"The images in {path} must be uint8, shaped NHW or NHWC, or N2HW or N2HWC for two "
            f"frames; they are {images.dtype}, shaped {images.shape}."
        )
    if len(targets) != len(images):
        raise DataError(f"{path} has {len(images):,} images but {len(targets):,} targets.")

    examples = []
    for row, image in enumerate(images):
        source = tuple(image) if paired else image
        examples.append(Example(f"{path}[{row}]", source, target=targets[row]))
    return examples


def _read_table(table: Table, headings: Sequence[str] | None) -> list[Example]:
    second_frame = table.headed("path2")
    others = [column for column in table.others if column != second_frame]
    target_columns = [] if headings is None else _target_columns(table, headings, others)
    decimal_comma = _has_decimal_commas(table, target_columns)

    examples = []
    for row in table.body:
        example = table.example_in(row)
        if second_frame is not None:
            example = replace(example, source=(*example.files, table.image_in(row, second_frame)))
        cells = [row.cell(column) for column in target_columns]
        if FOREIGN in map(as_label, cells):
            examples.append(replace(example, label=FOREIGN))
        else:
            target = _parse_target(table, row, cells, decimal_comma)
            examples.append(replace(example, target=target))
    return examples


def _target_columns(table: Table, headings: Sequence[str], others: list[int]) -> list[int]:
    """Return the columns with these headings, or else those of `others` that must be meant."""
    found = [table.headed(heading) for heading in headings]
    if found and None not in found:
        return [column for column in found if column is not None]
    generic = table.headed("target", "label")
    # Beside other columns, a heading that is missing may be a misspelling of one of those.
    outputs_are_named = not all(heading.isdecimal() for heading in headings)
    if generic is not None and (others == [generic] or not outputs_are_named):
        return [generic]
    if not others:
        return []
    can_go_by_position = not outputs_are_named or not table.header
    if can_go_by_position and len(others) <= max(1, len(headings)):
        return others

    if headings:
        problem = f"does not have all of the columns {quote_some(headings)}"
    else:
        problem = "has several columns"
    titles = [table.title(column) for column in others]
    raise DataError(
        f"{table.path} {problem}: name those that the network predicts, in its order, with "
        f"{option('target')}. It has {quote_some(titles)}."
    )


def _has_decimal_commas(table: Table, columns: list[int]) -> bool:
    """Return whether commas are decimal marks: semicolons part the cells, and none has a point."""
    cells = [_with_ascii_minus(cell) for column in columns for cell in table.column(column)]
    has_points = any("." in cell and _NUMBER.fullmatch(cell) for cell in cells)
    return table.delimiter == ";" and not has_points


def _parse_target(table: Table, row: Row, cells: list[str], decimal_comma: bool) -> Target | None:
    if not any(cells):
        return None
    if len(cells) == 1 and cells[0].lower().endswith(_TARGET_SUFFIXES):
        return table.beside(cells[0])
    numbers = [_parse_number(table, row, cell, decimal_comma) for cell in cells]
    return np.array(numbers, np.float32)


def _parse_number(table: Table, row: Row, cell: str, decimal_comma: bool) -> float:
    if is_missing(cell) or cell.lower() == "none":
        return math.nan
    text = _with_ascii_minus(cell)
    has_stray_comma = "," in text and not decimal_comma
    if has_stray_comma or not _NUMBER.fullmatch(text):
        raise DataError(
            f"{table.path}, line {row.line}: {cell!r} is not a plain number, such as -1234.5, or "
            "an .npy or .flo file."
        )
    return float(text.replace(",", "."))


def _with_ascii_minus(cell: str) -> str:
    return cell.replace("−", "-")
