"""Match the labels in a set of images to a network's outputs."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.errors import DataError
from demur.images.example import Example
from demur.images.tables import read_text

UNLABELLED = -1

Names = str | PathLike[str] | Sequence[str]


def read_names(names: Names) -> list[str]:
    """Class names in the order of the outputs: a file with one a line, or the names themselves."""
    if isinstance(names, str | PathLike):
        return [line.strip() for line in read_text(Path(names)).splitlines() if line.strip()]
    return list(names)


def possible_names(found: set[str], outputs: int, given: list[str] | None) -> list[list[str]]:
    """Each way to name the outputs that accounts for the labels found.

    Numbered folders allow two, since torchvision sorts "10" before "2".
    """
    if given is not None:
        if len(given) != outputs:
            raise DataError(f"There are {len(given)} class names for {outputs} network outputs.")
        return [given]
    numbered = all(label.isdecimal() for label in found)
    candidates = []
    if len(found) == outputs:
        candidates += [sorted(found, key=int), sorted(found)] if numbered else [sorted(found)]
    elif numbered and all(int(label) < outputs for label in found):
        candidates.append([str(index) for index in range(outputs)])
    else:
        raise DataError(
            f"The data has {len(found)} classes ({some(found)}) but the network has {outputs} "
            "outputs. Name the outputs, one a line, in a file given with --labels."
        )
    return candidates


def label_numbers(examples: Sequence[Example], names: Sequence[str]) -> NDArray[np.intp]:
    """Each image's class, or UNLABELLED."""
    indices = _label_indices({e.label for e in examples if e.label is not None}, names)
    return np.array(
        [UNLABELLED if e.label is None else indices[e.label] for e in examples], np.intp
    )


def _label_indices(labels: set[str], names: Sequence[str]) -> dict[str, int]:
    """A label is a class's name or, failing that, its number."""
    by_name = {name: index for index, name in enumerate(names)}
    if labels <= by_name.keys():
        return {label: by_name[label] for label in labels}
    if all(label.isdecimal() and int(label) < len(names) for label in labels):
        return {label: int(label) for label in labels}
    raise DataError(
        f"The data has labels that are not classes of the model: {some(labels - set(names))}. "
        f"Its classes are {some(names)}."
    )


def some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(map(repr, names[:6])) + (", …" if len(names) > 6 else "")
