"""Match the labels in a set of images to a network's outputs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.datasets.example import Example
from demur.errors import DataError
from demur.system.text import printable, read_lines

UNLABELLED = -1
FOREIGN = "(foreign)"
"""The label of an image that must be flagged. It is never a class."""

_MOST_CLASSES_LISTED = 20
# A terminal's colour codes, the padding of fixed-width exports, and marks of no width.
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\u00ad\u200b\u200e\u200f\u2060\ufeff]")
# pandas writes 1 as 1.0, and NumPy as 1.0e+00. Without a sign, 4e00 is more likely a code.
_FLOAT = re.compile(r"-?\d+(\.0+|(\.\d+)?[eE][-+]\d\d?)")

Names = str | PathLike[str] | Sequence[str]


@dataclass(frozen=True)
class Classes:
    """In the order of the network's outputs."""

    names: Sequence[str]
    synsets: Sequence[str] = ()
    """ImageNet's folder names, such as n01440764, for a network that has its classes."""

    def numbers(self, examples: Sequence[Example]) -> NDArray[np.intp]:
        """Each image's class, or UNLABELLED, which foreign images get too."""
        labels = [self._label_of(example) for example in examples]
        indices = self.indices({label for label in labels if label is not None})
        numbers = [UNLABELLED if label is None else indices[label] for label in labels]
        return np.array(numbers, np.intp)

    def _label_of(self, example: Example) -> str | None:
        if example.label is None and example.missing_mark is not None:
            mark = example.missing_mark
            named = [name for name in self.names if name.casefold() == mark.casefold()]
            return mark if named else None
        return None if example.label == FOREIGN else example.label

    def indices(self, labels: set[str]) -> dict[str, int]:
        """One reading must fit all of the labels: as names, as synsets or as numbers."""
        for spellings in (self.names, self.synsets, map(str, range(len(self.names)))):
            if labels <= (known := _unique(enumerate(spellings))).keys():
                return {label: known[label] for label in labels}
        # A folder `English_springer` means "English springer, English springer spaniel".
        known = _unique(
            (index, _plain(synonym))
            for index, name in enumerate(self.names)
            for synonym in (name, *name.split(","))
        )
        exact = _unique((index, _composed(name)) for index, name in enumerate(self.names))
        named = {label: exact.get(_composed(label), known.get(_plain(label))) for label in labels}
        unknown = [label for label, index in named.items() if index is None]
        if not unknown:
            return {label: index for label, index in named.items() if index is not None}
        numbers = {str(index): index for index in range(len(self.names))}
        if all(_plain(label) in numbers for label in labels):
            return {label: numbers[_plain(label)] for label in labels}
        raise DataError(
            f"The labels {some(unknown)} each name no class of the model, or several. Its "
            f"classes are {some(self.names)}. To name them otherwise, export with --labels. An "
            f"image of no class is labelled {FOREIGN}, and an unknown label is left empty."
        )


def read_names(names: Names) -> list[str]:
    """Class names in the order of the outputs: a file with one a line, or the names themselves."""
    if isinstance(names, str | PathLike):
        lines = read_lines(Path(names))
        if not lines:
            raise DataError(f"{names} holds no class names.")
        return lines
    return list(names)


def possible_names(found: set[str], outputs: int) -> list[list[str]]:
    """Each way to name the outputs of a network that has no names, after the labels found.

    Numbered folders allow two, since torchvision sorts "10" before "2".
    """
    numbered = all(label.isdecimal() for label in found)
    if len(found) == outputs:
        return [sorted(found, key=int), sorted(found)] if numbered else [sorted(found)]
    if numbered and all(int(label) < outputs for label in found):
        return [[str(index) for index in range(outputs)]]
    raise DataError(
        f"The data has {len(found)} classes ({some(found)}) but the network has {outputs} "
        "outputs. Name the outputs, one a line, in a file given with --labels."
    )


def as_label(text: str) -> str:
    return FOREIGN if _plain(text) == FOREIGN else text


def same_label(first: str, second: str) -> bool:
    return _meaning(first) == _meaning(second)


def usual_spellings(labels: Iterable[str], keep: Sequence[str] = ()) -> dict[str, str]:
    """For each label, the commonest spelling of it. Labels in `keep` stay as they are."""
    counts = Counter(labels)
    ranked = sorted(counts, key=lambda label: (-counts[label], label))
    usual: dict[str, str] = {}
    for label in (*keep, *ranked):
        usual.setdefault(_meaning(label), label if label in keep else _tidy(label))
    return {label: label if label in keep else usual[_meaning(label)] for label in counts}


def unify_spellings(*sets: Sequence[Example], keep: Sequence[str] = ()) -> list[list[Example]]:
    """The sets, with one spelling for `Cat` and `cat`, or `0` and `0.0`, throughout.

    `keep` names the model's classes, which stay apart however alike they are. So do single
    letters that differ in case.
    """
    labels = (example.label for examples in sets for example in examples if example.label)
    usual = usual_spellings(labels, keep)
    return [
        [
            replace(example, label=usual[example.label])
            if example.label and usual[example.label] != example.label
            else example
            for example in examples
        ]
        for examples in sets
    ]


def class_counts(examples: Sequence[Example]) -> str:
    """One line that counts each class's images, or those of the largest and smallest classes."""
    counts = Counter(example.label for example in examples)
    unlabelled = counts.pop(None, 0)
    foreign = counts.pop(FOREIGN, 0)
    listed = [f"{label} {count:,}" for label, count in counts.most_common()]
    if len(listed) > _MOST_CLASSES_LISTED:
        half = _MOST_CLASSES_LISTED // 2
        listed[half:-half] = [f"… {len(listed) - 2 * half:,} more classes …"]
    if unlabelled:
        listed.append(f"unlabelled {unlabelled:,}")
    if foreign:
        listed.append(f"foreign {foreign:,}")
    total = f"{len(examples):,} images"
    if any(example.group for example in examples):
        total += f" in {len({example.group or example for example in examples}):,} groups"
    return printable(f"{total}: {', '.join(listed)}")


def some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(map(repr, names[:6])) + (", …" if len(names) > 6 else "")


def _unique(pairs: Iterable[tuple[int, str]]) -> dict[str, int]:
    """The spellings that belong to just one class."""
    distinct = set(pairs)
    uses = Counter(spelling for _, spelling in distinct)
    return {spelling: index for index, spelling in distinct if uses[spelling] == 1}


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _tidy(label: str) -> str:
    """Without what cannot be seen, and with a whole number written as one."""
    visible = _INVISIBLE.sub("", _composed(label)).strip()
    if _FLOAT.fullmatch(visible) and float(visible).is_integer():
        return str(int(Decimal(visible)))
    return visible or label


def _meaning(label: str) -> str:
    """Equal for the spellings of one label. The letters `a` and `A` may be two classes."""
    letter = _tidy(label).removesuffix(".")
    return letter if len(letter) == 1 and letter.isalpha() else _plain(label)


def _plain(name: str) -> str:
    name = re.sub(r"(?<=\w)\.$", "", _tidy(name))
    if name.isdecimal():
        return str(int(name))
    # A hyphen at either end is a sign, as in -1 or A-.
    words = re.sub(r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])", " ", unicodedata.normalize("NFKC", name))
    return words.strip("_").casefold()
