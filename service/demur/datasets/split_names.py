"""Recognise the names of splits, such as train, Validation and seg_test."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

UNASSIGNED = "unassigned"
"""The role of an image that is in none of its set's splits."""

_ROLES = {
    **dict.fromkeys(("train", "training", "trn"), "training"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "vali", "dev"), "validation"),
    **dict.fromkeys(("calibration", "calib"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "eval", "evaluation", "holdout"), "test"),
    "trainval": "both",
}
_FILLER = re.compile("(?:seg|sets?|data|dataset|split|images?|imgs?|photos|files|folder)$")
_UNLABELLED = re.compile(r"pred(ict(ions?)?)?|infer(ence)?|unlabell?ed|unsupervised", re.IGNORECASE)
_ORDINAL = re.compile(r"^\d\d?[ _.-]+")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")


@dataclass(frozen=True)
class SplitName:
    """What a folder's name says of the split that it holds."""

    role: str
    subject: tuple[str, ...]
    """The rest of the name, which the splits of one data set share: `asl` in asl_train."""

    @property
    def is_bare(self) -> bool:
        """Whether the name holds only a role and numbers, as train2017 does."""
        return all(word.isdecimal() for word in self.subject)

    def complements(self, other: "SplitName") -> bool:
        """Return whether the two are different splits of one data set."""
        return self.subject == other.subject and self.role != other.role


def parse_split_name(name: str) -> SplitName | None:
    """Return the split that a folder's name stands for, if it stands for one."""
    roles = []
    subject = []
    for word in _WORD.findall(_ORDINAL.sub("", name)):
        stem = _FILLER.sub("", word.lower())
        if stem in _ROLES:
            roles.append(_ROLES[stem])
        elif stem:
            subject.append(stem)
    if len(roles) != 1:
        return None
    return SplitName(roles[0], tuple(subject))


@lru_cache
def role_of(name: str) -> str | None:
    """Return "training", "validation", "test" or "both" for a split's name, and otherwise None."""
    split = parse_split_name(name)
    return None if split is None else split.role


def splits_among(names: Collection[str]) -> list[str]:
    """Return those of a folder's subfolders that are splits rather than classes."""
    splits = {}
    for name in names:
        split = parse_split_name(name)
        if split is not None:
            splits[name] = split

    if len(splits) == len(names) and all(split.is_bare for split in splits.values()):
        return sorted(names)
    # One such name among others is a class, as `train` is beside `car` and `test_tube`.
    beside_unlabelled = any(map(_UNLABELLED.fullmatch, names))
    found = []
    for name, split in splits.items():
        has_complement = any(split.complements(other) for other in splits.values())
        if has_complement or (split.is_bare and beside_unlabelled):
            found.append(name)
    return sorted(found)
