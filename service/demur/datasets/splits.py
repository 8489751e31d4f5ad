"""Deal images into parts. A split is fixed, keeps groups whole, and shares each class evenly."""

import random
from collections import defaultdict
from collections.abc import Sequence

from demur.datasets.example import Example


def count_groups(examples: Sequence[Example]) -> int:
    """Return how many independent images there are."""
    return len({example.group or example for example in examples})


def in_lone_classes(examples: Sequence[Example]) -> list[Example]:
    """Return the images of each class that has only one group, unless most groups are such.

    Leaving such a group out leaves its whole class out, which says nothing of a new image.
    """
    by_label: dict[str | None, list[Example]] = defaultdict(list)
    for example in examples:
        by_label[example.label].append(example)
    lone = [members for members in by_label.values() if count_groups(members) == 1]
    if len(lone) > count_groups(examples) / 2:
        return []
    return [example for members in lone for example in members]


def split_off(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Return about `share` of the groups of each class, and the rest."""
    chosen: list[Example] = []
    rest: list[Example] = []
    for position, group in enumerate(_groups_by_class(examples)):
        is_due = round((position + 1) * share) > round(position * share)
        if is_due:
            chosen += group
        else:
            rest += group
    return chosen, rest


def deal_folds(examples: Sequence[Example], count: int) -> list[list[Example]]:
    """Return `count` parts, each with about the same number of groups."""
    folds: list[list[Example]] = [[] for _ in range(count)]
    for position, group in enumerate(_groups_by_class(examples)):
        folds[position % count] += group
    return folds


def _groups_by_class(examples: Sequence[Example]) -> list[list[Example]]:
    """Return the groups sorted by their first image's label, and shuffled within each label."""
    members: dict[object, list[Example]] = defaultdict(list)
    for example in examples:
        members[example.group or example].append(example)
    groups = list(members.values())
    random.Random(0).shuffle(groups)
    return sorted(groups, key=lambda group: group[0].label or "")
