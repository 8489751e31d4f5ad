"""Tell the folders of a data set's splits from the folders of classes, by their names."""

import re
from collections.abc import Collection
from typing import NamedTuple

_ROLES = {
    **dict.fromkeys(("train", "training", "trn"), "training"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "eval", "evaluation", "holdout"), "test"),
    "trainval": "both",
}
_FILLER = "(?:seg|sets?|data|dataset|split|images?|imgs?|photos|files|folder)"
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")


class Split(NamedTuple):
    role: str
    subject: tuple[str, ...]
    """The rest of the name, which the splits of one data set share: `asl` in asl_train."""


def split_named(name: str) -> Split | None:
    words = [re.sub(f"{_FILLER}$", "", word.lower()) for word in _WORD.findall(name)]
    roles = [_ROLES[word] for word in words if word in _ROLES]
    if len(roles) != 1:
        return None
    return Split(roles[0], tuple(word for word in words if word and word not in _ROLES))


def splits_among(names: Collection[str]) -> list[str]:
    """One such name among others is a class, as `train` is beside `car` and `test_tube`."""
    named = {name: split_named(name) for name in names}
    splits = {name: split for name, split in named.items() if split}
    if len(splits) == len(names) and all(_is_bare(split) for split in splits.values()):
        return sorted(names)
    return sorted(
        name
        for name, split in splits.items()
        if any(
            other.subject == split.subject and other.role != split.role for other in splits.values()
        )
    )


def _is_bare(split: Split) -> bool:
    return all(word.isdecimal() for word in split.subject)
