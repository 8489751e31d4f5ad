"""Sets for regression, in which each example has numbers for a target, and one or two frames."""

import math
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.datasets.cells import is_missing
from demur.datasets.example import Example
from demur.datasets.labels import some
from demur.datasets.sets import EVERYTHING, Data, Selection, open_with, read_file
from demur.datasets.tables import TABLE_SUFFIXES, Table
from demur.errors import DataError
from demur.images.preprocessing import is_image_shape

_TARGET_FILES = (".npy", ".flo")
_FLO_MARK, _FLO_UNKNOWN = b"PIEH", 1e9
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def open_measured(
    data: Data, columns: Sequence[str] | None = (), selection: Selection = EVERYTHING
) -> list[Example]:
    """`columns` head a table's targets; None reads none. IDX files have none."""
    names = [columns] if isinstance(columns, str) else columns

    def read(path: Path) -> list[Example]:
        if path.suffix.lower() in TABLE_SUFFIXES:
            return _from_table(Table(path), names)
        if path.suffix.lower() == ".npz":
            return _from_npz(path)
        return read_file(path)

    return open_with(read, data, selection)


def target_of(example: Example, shape: Sequence[int]) -> NDArray[np.float32]:
    """Shaped as the network's output, with NaN for what is unknown."""
    if example.target is None:
        return np.full(shape, np.nan, np.float32)
    target = example.target
    values = np.asarray(_read_target(target) if isinstance(target, Path) else target, np.float32)
    if values.ndim == 3 and values.shape != tuple(shape):
        values = values.transpose(2, 0, 1)  # Flow and depth are usually kept with channels last.
    if values.squeeze().shape != tuple(length for length in shape if length > 1):
        raise DataError(
            f"The target of {example.name} has {values.size:,} values, shaped {values.shape}, but "
            f"the network's output is shaped {tuple(shape)}. Give a --target for each."
        )
    return np.where(np.isfinite(values), values, np.nan).reshape(shape)


def _read_target(path: Path) -> NDArray[np.float32]:
    try:
        if path.suffix.lower() == ".npy":
            return np.asarray(np.load(path, allow_pickle=False), np.float32)
        data = path.read_bytes()
        if not data.startswith(_FLO_MARK):
            raise ValueError("it does not begin as a Middlebury flow file does")
        width, height = np.frombuffer(data, "<i4", 2, offset=4)
        flow = np.frombuffer(data, "<f4", offset=12).reshape(height, width, 2)
        return np.where(np.abs(flow) < _FLO_UNKNOWN, flow, np.float32("nan"))
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"Cannot read the target {path}: {error}") from None


def _from_npz(path: Path) -> list[Example]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            images = archive["images"]
            stored = archive.get("targets", archive.get("labels"))
            targets = [None] * len(images) if stored is None else stored.astype(np.float32)
    except (
        OSError,
        KeyError,
        ValueError,
        EOFError,
        TypeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as e:
        raise DataError(f"{path} is not an .npz of `images` and numeric `targets`: {e}") from None
    paired = images.ndim >= 4 and images.shape[1] == 2
    if images.dtype != np.uint8 or not is_image_shape(images.shape[1 + paired :]):
        raise DataError(
            f"The images in {path} must be uint8, shaped NHW or NHWC, or N2HW or N2HWC for two "
            f"frames; they are {images.dtype}, shaped {images.shape}."
        )
    if len(targets) != len(images):
        raise DataError(f"{path} has {len(images):,} images but {len(targets):,} targets.")
    return [
        Example(f"{path}[{row}]", tuple(image) if paired else image, target=target)
        for row, (image, target) in enumerate(zip(images, targets, strict=True))
    ]


def _from_table(table: Table, names: Sequence[str] | None) -> list[Example]:
    frames = [column for column in (table.file, table.headed("path2")) if column is not None]
    columns = [] if names is None else _target_columns(table, names, {*frames, table.group})
    marks = {
        mark for _, cells in table.body for c in columns for mark in _marks(table.cell(cells, c))
    }
    examples = []
    for line, cells in table.body:
        files = tuple(table.image(line, cells, column) for column in frames)
        texts = [table.cell(cells, column) for column in columns]
        target: Path | NDArray[np.float32] | None = None
        if len(texts) == 1 and texts[0].lower().endswith(_TARGET_FILES):
            target = table.beside(texts[0])
        elif any(texts):
            target = np.array([_number(table, line, text, marks) for text in texts], np.float32)
        source = files if len(files) > 1 else files[0]
        examples.append(Example(str(files[0]), source, None, table.group_in(cells), target))
    return examples


def _target_columns(table: Table, names: Sequence[str], taken: set[int | None]) -> list[int]:
    named = [table.headed(name) for name in names]
    if named and None not in named:
        return [column for column in named if column is not None]
    others = sorted(table.filled - taken)
    titles = [table.header[c] if c < len(table.header) else f"column {c + 1}" for c in others]
    if (plain := table.headed("target", "label")) is not None:
        return [plain]
    numbered = all(name.isdecimal() for name in names)  # The outputs were never named.
    if len(others) <= max(1, len(names)) and (numbered or not table.header or not others):
        return others
    lacking = f"does not have all of the columns {some(names)}" if names else "has several columns"
    raise DataError(
        f"{table.path} {lacking}: name those that the network predicts, in its order, with "
        f"--target. It has {some(titles)}."
    )


def _marks(text: str) -> set[str]:
    return {".", ","} & set(text) if _NUMBER.fullmatch(text.replace("−", "-")) else set()


def _number(table: Table, line: int, text: str, marks: set[str]) -> float:
    """A comma is a decimal mark only where it is the sole one, and semicolons part the cells."""
    if is_missing(text) or text.lower() == "none":
        return math.nan
    plain = text.replace("−", "-")
    if not _NUMBER.fullmatch(plain) or ("," in text and (marks, table.delimiter) != ({","}, ";")):
        raise DataError(
            f"{table.path}, line {line}: {text!r} is not a plain number, such as -1234.5, or an "
            ".npy or .flo file."
        )
    return float(plain.replace(",", "."))
