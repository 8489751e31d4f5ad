"""Match the labels in a set of images to a network's outputs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.errors import DataError
from demur.images.example import Example
from demur.text import read_lines

UNLABELLED = -1

Names = str | PathLike[str] | Sequence[str]


@dataclass(frozen=True)
class Classes:
    """In the order of the network's outputs."""

    names: Sequence[str]
    synsets: Sequence[str] = ()
    """ImageNet's folder names, such as n01440764, for a network that has its classes."""

    def numbers(self, examples: Sequence[Example]) -> NDArray[np.intp]:
        """Each image's class, or UNLABELLED."""
        indices = self.indices({e.label for e in examples if e.label is not None})
        numbers = [UNLABELLED if e.label is None else indices[e.label] for e in examples]
        return np.array(numbers, np.intp)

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
        if unknown := [label for label in labels if _plain(label) not in known]:
            raise DataError(
                f"The labels {some(unknown)} each name no class of the model, or several. Its "
                f"classes are {some(self.names)}. To name them otherwise, export with --labels."
            )
        return {label: known[_plain(label)] for label in labels}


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


def some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(map(repr, names[:6])) + (", …" if len(names) > 6 else "")


def _unique(pairs: Iterable[tuple[int, str]]) -> dict[str, int]:
    """The spellings that belong to just one class."""
    distinct = set(pairs)
    uses = Counter(spelling for _, spelling in distinct)
    return {spelling: index for index, spelling in distinct if uses[spelling] == 1}


def _plain(name: str) -> str:
    if (whole := name.removesuffix(".0")).isdecimal():  # pandas adds that if a cell is empty.
        return str(int(whole))
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()
