"""Recognise data that is laid out as a folder for each split, such as train/ and val/."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from demur.datasets.joining import Data, Part, parts_of

_ROLES = {
    **dict.fromkeys(("train", "training", "trn"), "training"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "eval", "evaluation", "holdout"), "test"),
    "trainval": "both",
}
_FILLER = re.compile("(?:seg|sets?|data|dataset|split|images?|imgs?|photos|files|folder)$")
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
    for word in _WORD.findall(name):
        stem = _FILLER.sub("", word.lower())
        if stem in _ROLES:
            roles.append(_ROLES[stem])
        elif stem:
            subject.append(stem)
    if len(roles) != 1:
        return None
    return SplitName(roles[0], tuple(subject))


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
    return sorted(
        name
        for name, split in splits.items()
        if any(split.complements(other) for other in splits.values())
    )


def find_validation_set(data: Data, calibration: Data | None) -> tuple[Data, Data | None]:
    """Return the data to fit on and the data to calibrate on.

    A set that holds train/ and val/ is narrowed to its train/. Unless `calibration` is given, the
    val/ beside each train/ calibrates. A test set is never taken, since it must stay unused to be
    a test.
    """
    parts = [_training_part(part) for part in parts_of(data)]
    if calibration is not None:
        return parts, calibration

    folders = [Path(part).absolute() for part in parts if not isinstance(part, list)]
    fitted = {folder.resolve() for folder in folders}
    validation_folders = []
    for folder in folders:
        validation = _validation_folder(folder)
        if validation is not None and validation.resolve() not in fitted:
            validation_folders.append(validation)
    return parts, validation_folders or None


def _training_part(part: Part) -> Part:
    if isinstance(part, list) or not Path(part).is_dir():
        return part
    subfolders = Path(part).glob("*/")
    training = [folder for folder in subfolders if _validation_folder(folder) is not None]
    return training[0] if len(training) == 1 else part


def _validation_folder(folder: Path) -> Path | None:
    """Return the validation folder beside a training folder, and None for any other folder."""
    split = parse_split_name(folder.name)
    if split is None or split.role != "training" or not folder.is_dir():
        return None
    wanted = SplitName("validation", split.subject)
    for sibling in sorted(folder.parent.glob("*/")):
        if parse_split_name(sibling.name) == wanted:
            return sibling
    return None
