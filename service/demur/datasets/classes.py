"""Match the labels in a set of images to a network's outputs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.datasets.example import Example
from demur.datasets.label_text import composed, normalised
from demur.datasets.labels import FOREIGN, UNLABELLED, quote_some
from demur.errors import DataError
from demur.system.spelling import option

_LEADING_ID = re.compile(r"(?P<id>\d+|n\d{8})[ ._-]+(?P<name>.+)")


@dataclass(frozen=True)
class Classes:
    """A network's classes, in the order of its outputs."""

    names: Sequence[str]
    synsets: Sequence[str] = ()
    """The classes' ids, where those are not their indices: n01440764, or numbers from 1."""

    def indices_of(self, examples: Sequence[Example]) -> NDArray[np.intp]:
        """Return each image's class index. Unlabelled and foreign images get UNLABELLED.

        Raises:
            DataError: A label names no class, or several.
        """
        labels = [self._class_label(example) for example in examples]
        indices = self.indices({label for label in labels if label is not None})
        numbers = [UNLABELLED if label is None else indices[label] for label in labels]
        return np.array(numbers, np.intp)

    def indices(self, labels: set[str]) -> dict[str, int]:
        """Return the class index of each label.

        One reading must fit all of the labels: as names, as synsets or as numbers. Exact
        spellings are tried before loose ones.

        Raises:
            DataError: A label names no class, or several.
        """
        numerals = [str(index) for index in range(len(self.names))]
        if any(synset.isdecimal() for synset in self.synsets):
            numerals = []  # A number must mean the same, whichever others a set holds.
        for spellings in (self.names, self.synsets, numerals):
            known = _unambiguous([spelling] for spelling in spellings)
            if labels <= known.keys():
                return {label: known[label] for label in labels}

        matched = self._match_names_loosely(labels)
        unknown = labels - matched.keys()
        if not unknown:
            return matched

        as_numerals = {label: normalised(label) for label in labels}
        for spellings in (self.synsets, numerals):
            known = _unambiguous([spelling] for spelling in spellings)
            if set(as_numerals.values()) <= known.keys():
                return {label: known[numeral] for label, numeral in as_numerals.items()}

        raise DataError(
            f"The labels {quote_some(unknown)} each name no class of the model, or several. Its "
            f"classes are {quote_some(self.names)}. To name them otherwise, export with "
            f"{option('labels')}. An image of no class is labelled {FOREIGN}, and an unknown "
            "label is left empty."
        )

    def _class_label(self, example: Example) -> str | None:
        """Return the label that should name the image's class, if it has a class."""
        if example.label == FOREIGN:
            return None
        if example.enclosing_folder is not None and example.enclosing_folder in self.names:
            return example.enclosing_folder
        if example.label is not None or example.missing_mark is None:
            return example.label
        mark = example.missing_mark.casefold()
        if any(name.casefold() == mark for name in self.names):
            return example.missing_mark
        return None

    def _match_names_loosely(self, labels: set[str]) -> dict[str, int]:
        """Return the class index of each label that is some spelling of just one name."""
        by_name = _unambiguous([composed(name)] for name in self.names)
        by_synonym = _unambiguous(_synonyms(name) for name in self.names)
        matched = {}
        for label in labels:
            # Folders are often named with an id too, as 0_cat and n02085620-Chihuahua are.
            with_id = _LEADING_ID.fullmatch(label)
            if composed(label) in by_name:
                matched[label] = by_name[composed(label)]
            elif normalised(label) in by_synonym:
                matched[label] = by_synonym[normalised(label)]
            elif with_id and with_id["id"].startswith("n") and with_id["id"] in self.synsets:
                matched[label] = self.synsets.index(with_id["id"])
            elif with_id and normalised(with_id["name"]) in by_synonym:
                matched[label] = by_synonym[normalised(with_id["name"])]
        return matched


def _synonyms(name: str) -> list[str]:
    # A folder `English_springer` means "English springer, English springer spaniel".
    return [normalised(synonym) for synonym in (name, *name.split(","))]


def _unambiguous(spellings_by_class: Iterable[Sequence[str]]) -> dict[str, int]:
    """Return the class index of each spelling that belongs to just one class."""
    owners: dict[str, set[int]] = defaultdict(set)
    for index, spellings in enumerate(spellings_by_class):
        for spelling in spellings:
            owners[spelling].add(index)
    return {spelling: min(indices) for spelling, indices in owners.items() if len(indices) == 1}


def possible_names(found: set[str], outputs: int) -> list[list[str]]:
    """Return each way to name a network's outputs after the labels that were found.

    Raises:
        DataError: The labels do not fit that number of outputs.
    """
    numbered = all(label.isdecimal() for label in found)
    if len(found) == outputs and numbered:
        # Both orders are in use, since torchvision sorts "10" before "2".
        return [sorted(found, key=int), sorted(found)]
    if len(found) == outputs:
        return [sorted(found)]
    if numbered and all(int(label) < outputs for label in found):
        return [[str(index) for index in range(outputs)]]
    raise DataError(
        f"The data has {len(found)} classes ({quote_some(found)}) but the network has {outputs} "
        f"outputs. Name the outputs, one a line, in a file given with {option('labels')}."
    )
