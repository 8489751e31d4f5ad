"""Interpret the cells in a column of labels."""

import re
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import lru_cache

from demur.datasets.example import Example
from demur.datasets.label_text import normalised
from demur.datasets.labels import as_label, doubt_about_foreign
from demur.errors import DataError

# What people, data libraries and spreadsheets write for a missing value.
_MISSING = frozenset(
    {"na", "n/a", "n.a.", "<na>", "nan", "null", "(null)", "\\n", "(blank)"}
    | {"-", "--", "–", "—", "?", "??", "???", "."}
    | {"#n/a", "#na", "#null!", "#value!", "#ref!", "#name?", "#div/0!", "#num!", "#nv"}
)
_MISSING_OR_CLASS = frozenset({"none", "nil", "missing", "unlabelled", "unlabeled"})

_TRUE = ("1", "true")
_FALSE = ("0", "false")

# Label Studio wraps its lists in an object.
_WRITTEN_LIST = re.compile(r'\[.*,.*\]|\{"choices": *\[.*,.*\]\}', flags=re.DOTALL)
_LIST_SEPARATOR = r"[;|]"
# These are common within names too, such as "tench, Tinca tinca".
_WEAK_SEPARATORS = (r"[,+&/]", r"\s")


def is_missing(cell: str) -> bool:
    """Return whether a cell is empty, or holds a mark for a missing value, such as NA."""
    return not cell or cell.casefold() in _MISSING


def is_binary(cell: str) -> bool:
    """Return whether a cell could be in a column of 0 and 1."""
    return is_missing(cell) or _mark(cell) in _TRUE + _FALSE


def is_true(cell: str) -> bool:
    """Return whether a cell holds 1 or true, however it is written."""
    return _mark(cell) in _TRUE


@lru_cache
def _mark(cell: str) -> str:
    return normalised(cell.replace(",", "."))


def with_label(example: Example, cell: str) -> Example:
    """Return the example with the label that a cell gives it, if the cell gives one."""
    if is_missing(cell):
        return replace(example, missing_mark=cell or None)
    if cell.casefold() in _MISSING_OR_CLASS:
        doubt = (
            f"The label {cell!r} of {example.name} may be a class, or may stand for no label. If "
            "it is no label, empty those cells."
        )
        return replace(example, label=cell, doubt=doubt)
    return replace(example, label=as_label(cell), doubt=doubt_about_foreign(cell, example.name))


def refuse_several_labels(examples: Sequence[Example]) -> None:
    """Raise a DataError if a label is really a list of labels, such as `cat;dog`."""
    first_with_label = {example.label: example for example in reversed(examples) if example.label}
    labels = first_with_label.keys()
    item_counts: Counter[str] = Counter()
    for label in labels:
        item_counts.update(_split(label, _LIST_SEPARATOR))

    for label, example in first_with_label.items():
        if _is_list(label, item_counts) or _joins_labels(label, labels):
            raise DataError(
                f"{example.name} has several labels, {label!r}. Multi-label data is not "
                "supported yet: give each image one label. If this is one class, join the words "
                "of its name with underscores."
            )


def _is_list(label: str, item_counts: Counter[str]) -> bool:
    if _WRITTEN_LIST.fullmatch(label):
        return True
    # A class's name may hold any mark, so it is a list only if an item occurs elsewhere too.
    items = _split(label, _LIST_SEPARATOR)
    return len(items) > 1 and any(item_counts[item] > 1 for item in items)


def _joins_labels(label: str, labels: Set[str]) -> bool:
    """Return whether a label consists of nothing but other labels."""
    for separator in _WEAK_SEPARATORS:
        items = _split(label, separator)
        if len(items) > 1 and items <= labels:
            return True
    return False


def _split(label: str, separator: str) -> set[str]:
    items = {item.strip() for item in re.split(separator, label)}
    return items - {""}
