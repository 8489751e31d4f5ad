"""Labels that are kept in a file among a folder's images, such as metadata.csv."""

import logging
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from demur.datasets.example import Example
from demur.datasets.joining import file_identity, join
from demur.datasets.labels import same_label
from demur.datasets.patterns import is_excluded
from demur.datasets.tables import TABLE_SUFFIXES, Table
from demur.errors import DataError

_SPREADSHEETS = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet")
_TEXTS = (".txt", ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml")
_NOTICE = re.compile("licen[cs]e|readme|attribution|credits|sums", flags=re.IGNORECASE)
_BYTES_SEARCHED = 2**20

Reader = Callable[[Path], list[Example]]

log = logging.getLogger("demur")


def label_files(folder: Path, images: Sequence[Path], exclude: Sequence[str]) -> list[Path]:
    """The folder's spreadsheets, and its text files that name one of its images."""
    names = {image.name for image in images}
    stems = {image.stem for image in images}
    candidates = [
        file
        for file in sorted(folder.iterdir())
        if file.suffix.lower() in _SPREADSHEETS + _TEXTS
        and file.stem not in stems  # Notes on a single image.
        and not file.name.startswith((".", "~$"))
        and not _NOTICE.search(file.stem)
        and not is_excluded(file, folder, exclude)
        and file.is_file()
    ]
    return [
        file for file in candidates if file.suffix.lower() in _SPREADSHEETS or _names(file, names)
    ]


def labelled_by(files: Sequence[Path], examples: list[Example], read: Reader) -> list[Example]:
    """The images of a folder without class folders, with what its one label file says of them."""
    if len(files) > 1:
        raise DataError(
            f"Any of {', '.join(map(str, files))} could hold the folder's labels: give the right "
            f"one instead of the folder, or pass over the others, as with {_option(files[-1])}."
        )
    file = files[0]
    try:
        rows = _rows_for(file, examples, read)
    except DataError as error:
        raise DataError(
            f"{file} seems to hold the folder's labels, but cannot be used. {error} To use the "
            f"images without it, pass {_option(file)}."
        ) from error
    log.info("%s lists %d of the %d images in its folder.", file, len(rows), len(examples))
    # The second frame of a pair is no example of its own.
    listed = {file_identity(frame) for row in rows for frame in row.files}
    return rows + [example for example in examples if _identity(example) not in listed]


def checked_against(files: Sequence[Path], examples: list[Example], read: Reader) -> list[Example]:
    """The images of class folders, with the groups and targets of label files that agree."""
    for file in files:
        try:
            rows = _rows_for(file, examples, read)
        except DataError as error:
            log.warning("The labels are the folders' names, and %s is not used. %s", file, error)
            continue
        _refuse_contradiction(file, rows, examples)
        facts = {_identity(row): row for row in rows}
        examples = [_with_facts(example, facts.get(_identity(example))) for example in examples]
    return examples


def _rows_for(file: Path, examples: list[Example], read: Reader) -> list[Example]:
    if file.suffix.lower() not in TABLE_SUFFIXES:
        raise DataError("Save it as a CSV with the columns `path` and `label`.")
    table = Table(file)
    if table.headed("confidence") is not None and table.headed("label") is None:
        raise DataError("It holds predictions: head a column `label` once it has been checked.")
    present = {_identity(example) for example in examples}
    # A table among class folders often gives bare names. Those that repeat tell nothing.
    by_name: dict[str, list[Example]] = {}
    for example in examples:
        by_name.setdefault(example.files[0].name, []).append(example)
    rows = []
    for row in read(file):
        namesakes = by_name.get(row.files[0].name, [])
        if _identity(row) in present:
            rows.append(row)
        elif len(namesakes) == 1 and row.files == (file.parent / row.files[0].name,):
            rows.append(replace(row, name=namesakes[0].name, source=namesakes[0].source))
    if not rows:
        raise DataError("Its paths, which start from its folder, lead to none of the images.")
    return rows


def _refuse_contradiction(file: Path, rows: list[Example], examples: list[Example]) -> None:
    """The file may call the classes otherwise, such as by number, if it does so throughout."""
    folders = {_identity(example): example.label for example in examples}
    names = {name for name in folders.values() if name}
    pairs = {(row.label, folders[_identity(row)]): row for row in join(rows) if row.label}
    label_in: dict[str, str] = {}
    folder_of: dict[str, str] = {}
    for (label, folder), row in pairs.items():
        assert folder is not None
        consistent = (
            same_label(label_in.setdefault(folder, label), label)
            and folder_of.setdefault(label, folder) == folder
        )
        renamed = not any(same_label(label, name) for name in names)
        if not (consistent and (renamed or same_label(label, folder))):
            raise DataError(
                f"{file} contradicts the class folders: it labels {row.name} {label!r}. Give "
                f"that file instead of the folder, or keep to the folders with {_option(file)}."
            )


def _with_facts(example: Example, row: Example | None) -> Example:
    if row is None:
        return example
    target = example.target if row.target is None else row.target
    return replace(example, group=row.group or example.group, target=target)


def _identity(example: Example) -> object:
    return file_identity(example.files[0])


def _names(file: Path, images: set[str]) -> bool:
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            text = stream.read(_BYTES_SEARCHED)
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error
    words = re.split(r"""[\s/\\,;|"'<>]+""", text)
    endings = {name.split()[-1] for name in images}
    return not endings.isdisjoint(words)


def _option(file: Path) -> str:
    return f"--exclude {shlex.quote(file.name)}"
