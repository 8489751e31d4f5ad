"""Read a file of class names, in the forms in which models and data sets publish them."""

import ast
import csv
import json
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from demur.datasets.classes import Classes
from demur.datasets.label_text import cleaned
from demur.datasets.rows import CODE_FENCE, delimited_rows
from demur.errors import DataError
from demur.system.text import read_text

Names = str | PathLike[str] | Sequence[str]
"""Class names, or a file that holds them."""

SYNSET = re.compile(r"n\d{8}")

_ID = re.compile(rf"\d+|{SYNSET.pattern}")
_ID_AND_NAME = re.compile(rf"(?P<id>{_ID.pattern})(\s*(:|=>?|->)\s*|[.)]?\s+(-\s+)?)(?P<name>.+)")
_NAME_AND_NUMBER = re.compile(r"(?P<name>.+?):?\s+(?P<id>\d+)")
_SYNSET_AND_NAME = re.compile(rf"(?P<id>{SYNSET.pattern})[\s,]+(?P<name>.+)")
_DELIMITERS = "\t;,|"
_ASSIGNMENT = re.compile(r"^\w+ *= *(?=[\[{])")
_NAME_KEYS = (
    *("id2label", "labels", "names", "classes", "class_names", "label_names", "categories"),
    *("label2id", "class_to_idx"),
)
_NAME_HEADING = re.compile(r"(class|label|category)?[ _]?names?|labels?|class(es)?|category", re.I)
_ID_HEADING = re.compile(r"(class|label|category)?[ _]?(id|index|idx|number|no)|wnid|synset|", re.I)
_LEAST_DISTINCT = 0.9
"""ImageNet has two names twice, but `1 euro` and `2 euro` are names with their numbers."""
_ONE_A_LINE = "write one name a line, in the order of the outputs"


class _Entry(NamedTuple):
    name: str
    id: str | None = None
    """A number or a synset."""


def read_names(names: Names) -> Classes:
    """Return the classes of a list or a file of names, with any ids that the file gives them.

    Raises:
        DataError: The file cannot be read, is empty, or is in no known form.
    """
    if not isinstance(names, str | PathLike):
        return Classes(list(names))
    path = Path(names)
    text = read_text(path).strip()
    document = _parse_document(path, text)
    try:
        entries = _from_lines(text) if document is None else _from_document(path, document)
    except csv.Error as error:
        raise DataError(f"{path} is no list of class names ({error}): {_ONE_A_LINE}.") from error
    if not entries:
        raise DataError(f"{path} holds no class names: {_ONE_A_LINE}.")
    entries = [entry._replace(name=cleaned(entry.name.strip())) for entry in entries]
    if not all(entry.name for entry in entries):
        raise DataError(f"{path} has a class without a name: {_ONE_A_LINE}.")
    return _ordered(path, entries)


def _ordered(path: Path, entries: list[_Entry]) -> Classes:
    ids = [entry.id for entry in entries if entry.id is not None]
    if len(ids) < len(entries):
        return Classes([entry.name for entry in entries])
    numbered = all(text.isdecimal() for text in ids)
    if numbered:
        ids = [str(int(text)) for text in ids]

    name_of: dict[str, str] = {}
    for text, entry in zip(ids, entries, strict=True):
        if name_of.setdefault(text, entry.name) != entry.name:
            raise DataError(
                f"{path} gives the id {text} to both {name_of[text]!r} and {entry.name!r}: give "
                f"each class its own, or {_ONE_A_LINE}."
            )
    ids = sorted(name_of, key=int) if numbered else list(name_of)
    names = [name_of[text] for text in ids]
    with_synsets = [_SYNSET_AND_NAME.fullmatch(name) for name in names]
    if all(with_synsets):  # As in `0 n01440764 tench`.
        names = [match["name"] for match in with_synsets if match]
        ids = [match["id"] for match in with_synsets if match]
    are_indices = ids == [str(index) for index in range(len(ids))]
    return Classes(names, () if are_indices else ids)


def _parse_document(path: Path, text: str) -> Any:
    """Return the value of YAML, JSON or a Python literal, or None if the text is lines of names."""
    if path.suffix.lower() in (".yaml", ".yml"):
        try:
            return yaml.load(text, yaml.BaseLoader)  # It gives only text, so `no` stays a name.
        except yaml.YAMLError as error:
            raise DataError(f"{path} is not valid YAML: mend it, or {_ONE_A_LINE}.") from error
    text = _ASSIGNMENT.sub("", text)
    is_json = path.suffix.lower() == ".json" or text.startswith("{")
    if not is_json and not text.startswith("["):
        return None
    try:
        return json.loads(text)
    except json.JSONDecodeError as json_error:
        try:
            return ast.literal_eval(text)
        except (SyntaxError, ValueError, TypeError):
            if not is_json:
                return None  # Such as a first class that is called [background].
            raise DataError(
                f"{path} is not valid JSON ({json_error}): mend it, or {_ONE_A_LINE}."
            ) from json_error


def _from_document(path: Path, document: Any) -> list[_Entry]:
    if isinstance(document, dict):
        for key in _NAME_KEYS:
            if isinstance(document.get(key), list | dict):
                return _from_document(path, document[key])
        entries = [_from_pair(str(key), value) for key, value in document.items()]
    elif isinstance(document, list | tuple):
        entries = [_from_item(item) for item in document]
    else:
        entries = [None]

    known = [entry for entry in entries if entry is not None]
    if len(known) < len(entries):
        raise DataError(
            f"{path} is neither a list of class names nor a map between names and numbers: "
            f"{_ONE_A_LINE}."
        )
    return known


def _from_pair(key: str, value: object) -> _Entry | None:
    if isinstance(value, int):
        return _Entry(key, str(value))
    if _ID.fullmatch(key):
        item = _from_item(value)
        return None if item is None else _Entry(item.name, key)
    if isinstance(value, str) and _ID.fullmatch(value):
        return _Entry(key, value)
    return None


def _from_item(item: object) -> _Entry | None:
    match item:
        case str() | int():
            return _Entry(str(item))
        case [str(synset), str(name)] if SYNSET.fullmatch(synset):
            return _Entry(name, synset)
        case [int(number), str(name)] | {"name": str(name), "id": int(number)}:
            return _Entry(name, str(number))
        case {"name": str(name)}:
            return _Entry(name)
    return None


def _from_lines(text: str) -> list[_Entry]:
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    lines = [line for line in lines if not line.startswith((CODE_FENCE, "# "))]
    entries = (
        _from_columns(lines)
        or _from_spaced_ids(lines, _ID_AND_NAME)
        or _from_spaced_ids(lines, _NAME_AND_NUMBER)
    )
    if entries:
        return entries
    if len(lines) == 1:  # No network has one class, so the line is a list.
        lines = max((row for mark in _DELIMITERS for row in _rows(lines[0], mark)), key=len)
    return [_Entry(_unquoted(line)) for line in lines]


def _from_columns(lines: list[str]) -> list[_Entry] | None:
    """Read `0,tench` or `tench,0`, with or without a header."""
    for delimiter in _DELIMITERS:
        rows = _rows("\n".join(lines), delimiter)
        start = next((index for index, row in enumerate(rows) if any(map(_ID.fullmatch, row))), 0)
        body = rows[start:]
        header = rows[start - 1] if start else []
        is_header = len(header) > 1 and any(map(_is_heading, header))
        if len(body) < 2 or any(len(row) < 2 for row in body) or (header and not is_header):
            continue

        named = [column for column, cell in enumerate(header) if _NAME_HEADING.fullmatch(cell)]
        columns = list(zip(*body, strict=False))
        ids = [column for column, cells in enumerate(columns) if all(map(_ID.fullmatch, cells))]
        others = [column for column in (*named, *range(len(columns))) if column not in ids]
        if not ids or not others or others[0] >= len(columns):
            continue
        names = list(columns[others[0]])
        if delimiter == "," and ids == [0] and len(header) <= 2:
            # The synonyms in `0,tench, Tinca tinca` are seldom quoted.
            names = [", ".join(row[1:]) for row in body]
        return [_Entry(name, text) for name, text in zip(names, columns[ids[0]], strict=True)]
    return None


def _from_spaced_ids(lines: list[str], pattern: re.Pattern[str]) -> list[_Entry] | None:
    """Read `0 Cat`, `Cat 0` or `n01440764 tench`, unless the numbers are part of the names."""
    if lines and all(map(_is_heading, lines[0].removesuffix(":").split())):
        lines = lines[1:]
    entries = []
    for line in lines:
        match = pattern.fullmatch(line)
        if match is None:
            return None
        entries.append(_Entry(_unquoted(match["name"].removesuffix(",")), match["id"]))

    numbers = sorted(int(entry.id) for entry in entries if entry.id and entry.id.isdecimal())
    # A number after a name is more often part of it, as in `Apollo 1`, so it must count from 0.
    starts = (0, 1) if pattern is _ID_AND_NAME else (0,)
    count_up = any(numbers == list(range(start, start + len(numbers))) for start in starts)
    distinct = len({entry.name for entry in entries}) >= _LEAST_DISTINCT * len(entries)
    return entries if count_up and distinct else None


def _is_heading(cell: str) -> bool:
    return bool(_NAME_HEADING.fullmatch(cell) or _ID_HEADING.fullmatch(cell))


def _rows(text: str, delimiter: str) -> list[list[str]]:
    rows = [list(map(cleaned, row.cells)) for row in delimited_rows(text, delimiter)]
    for cells in rows:
        while not cells[-1]:
            cells.pop()
    return rows


def _unquoted(name: str) -> str:
    match = re.fullmatch(r"""(["'])(.+)\1,?""", name)
    return match[2] if match else name
