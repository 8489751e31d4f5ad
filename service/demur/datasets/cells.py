"""What a cell in a column of labels means."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from demur.datasets.example import Example
from demur.datasets.labels import as_label
from demur.errors import DataError

_MISSING = frozenset(
    {"na", "n/a", "n.a.", "<na>", "nan", "null", "(null)", "\\n", "(blank)"}
    | {"-", "--", "–", "—", "?", "??", "???", "."}
    | {"#n/a", "#na", "#null!", "#value!", "#ref!", "#name?", "#div/0!", "#num!", "#nv"}
)
_MISSING_OR_CLASS = frozenset({"none", "nil", "missing", "unlabelled", "unlabeled"})


def is_missing(cell: str) -> bool:
    return not cell or cell.casefold() in _MISSING


def with_label(example: Example, cell: str) -> Example:
    if is_missing(cell):
        return replace(example, missing_mark=cell or None)
    if cell.casefold() in _MISSING_OR_CLASS:
        doubt = (
            f"The label {cell!r} of {example.name} may be a class, or may stand for no label. If "
            "it is no label, empty those cells."
        )
        return replace(example, label=cell, doubt=doubt)
    return replace(example, label=as_label(cell))


def refuse_several_labels(examples: Sequence[Example]) -> None:
    """A class's name may hold any mark, so a cell is a list only if its parts occur elsewhere."""
    labelled = {example.label: example for example in reversed(examples) if example.label}
    listed = {label: _parts(label, r"[;|]") for label in labelled}
    uses = Counter(part for parts in listed.values() for part in parts)
    for label, example in labelled.items():
        is_list = len(listed[label]) > 1 and any(uses[part] > 1 for part in listed[label])
        is_python_list = label.startswith("[") and label.endswith("]") and "," in label
        # These marks are common within names, such as "tench, Tinca tinca".
        joins_labels = any(
            len(parts) > 1 and parts <= labelled.keys()
            for parts in (_parts(label, r"[,+&/]"), _parts(label, r"\s"))
        )
        if is_list or is_python_list or joins_labels:
            raise DataError(
                f"{example.name} has several labels, {label!r}. Multi-label data is not "
                "supported yet: give each image one label. If this is one class, join the words "
                "of its name with underscores."
            )


def _parts(label: str, separator: str) -> set[str]:
    return {part.strip() for part in re.split(separator, label)} - {""}
