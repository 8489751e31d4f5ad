"""Find the splits of a data set: a folder, a table or a zip for each, or a column in a table."""

import logging
from collections.abc import Sequence
from pathlib import Path

from demur.datasets.example import Example
from demur.datasets.joining import Data, Part, parts_of, paths_in
from demur.datasets.label_text import comparison_key
from demur.datasets.labels import FOREIGN, quote_some
from demur.datasets.locating import TABLES_FOLDER
from demur.datasets.rows import TABLE_SUFFIXES
from demur.datasets.split_names import (
    UNASSIGNED,
    SplitName,
    parse_split_name,
    role_of,
    splits_among,
)
from demur.datasets.walking import entries
from demur.datasets.zips import locate
from demur.errors import DataError
from demur.system.spelling import repeated_option

# The splits that each use of a set takes from a column of splits, the best first.
FOR_FITTING = ("training", "both", UNASSIGNED, "validation")
FOR_CALIBRATION = ("validation", "test", UNASSIGNED, "both")
FOR_EVALUATION = ("test", "validation", UNASSIGNED, "both")

_FOLDER = ""
_KINDS = (_FOLDER, *TABLE_SUFFIXES, ".zip")
"""The suffixes of splits. Of several forms, the first that has a validation split is taken."""
_DATA_FOLDERS = ("data", "dataset", "images")
_DEEPEST_WRAPPING = 5

log = logging.getLogger("demur")


def find_validation_set(data: Data, calibration: Data | None) -> tuple[Data, Data | None]:
    """Return the data to fit on and the data to calibrate on.

    A set that holds splits is narrowed to its train/. Unless `calibration` is given, the val/
    beside each train/ calibrates. A test set is never taken, since it must stay unused to be a
    test.

    Raises:
        DataError: A zip cannot be unpacked.
    """
    parts = [_training_part(part) for part in parts_of(data)]
    if calibration is not None:
        return parts, calibration
    return parts, _beside_training(parts, "validation") or None


def best_split(examples: list[Example], roles: Sequence[str]) -> list[Example]:
    """Return the images of the first role that any has, and those of sets without splits."""
    present = {example.split for example in examples}
    role = next((role for role in roles if role in present), None)
    if role is None:
        return examples
    chosen = [example for example in examples if example.split in (role, None)]
    log.info("The %s split is taken: %d of the %d images.", role, len(chosen), len(examples))
    return chosen


def advice_on_test_set(data: Data, examples: Sequence[Example]) -> str:
    """Return a sentence on how to calibrate with a set's test split, if it has one."""
    tests = _beside_training(data, "test")
    if any(example.split == "test" for example in examples):
        tests = paths_in(data)
    if not tests:
        return ""
    return (
        " There is a test split, which is used only if you name it: add "
        f"{repeated_option('calibration', *tests)} to calibrate on it. It is then no longer a fair "
        "test of the bundle, and must have labels if an error rate is to be promised."
    )


def can_calibrate(
    validation: Data, held_out: Sequence[Example], training: Sequence[Example], optional: bool
) -> bool:
    """Return whether a validation split that the user did not name is laid out as training is.

    Args:
        validation: Where the split is.
        held_out: Its images.
        training: The images of the training split.
        optional: Whether some of the training split could calibrate instead.

    Raises:
        DataError: It is laid out otherwise, and nothing else could calibrate.
    """
    expected = _classes(training)
    found = _classes(held_out)
    if not expected or not expected.keys().isdisjoint(found):
        return True

    paths = paths_in(validation)
    has = f"the labels {quote_some(found.values())}" if found else "no labels"
    cause = (
        f"{', '.join(map(str, paths))} is laid out differently from the training split: its "
        f"images have {has}, where those have {quote_some(expected.values())}."
    )
    if optional:
        log.warning("%s It is not used, and some of the training split calibrates.", cause)
        return False
    raise DataError(
        f"{cause} Sort it into the same class folders, or put a CSV with the columns `path` and "
        f"`label` in it. To use it as it is, add {repeated_option('calibration', *paths)}"
    )


def _classes(examples: Sequence[Example]) -> dict[str, str]:
    labels = {example.label for example in examples if example.label} - {FOREIGN}
    return {comparison_key(label): label for label in labels}


def _training_part(part: Part) -> Part:
    """Return the training split that a set holds, or else the set."""
    if isinstance(part, list):
        return part
    training = _training_below(Path(part), _DEEPEST_WRAPPING)
    if training is None:
        return part
    log.info("%s holds splits, of which %s is fitted.", training.parent, training.name)
    return training


def _training_below(folder: Path, depth: int) -> Path | None:
    """Return the training split in a folder, or in one that is at most `depth` below it."""
    on_disk = locate(folder).path
    found = [_training_in(on_disk, kind) for kind in _KINDS]
    forms = [folder / path.name for path in found if path is not None]
    if forms:
        return max(forms, key=lambda path: _sibling(path, "validation") is not None)
    if depth == 0:
        return None

    # Unpacking often leaves a set inside a folder or two.
    names = list(_of_kind(on_disk, _FOLDER))
    if len(names) > 1:
        data_folders = [name for name in names if name.lower() in _DATA_FOLDERS]
        names = data_folders + [name for name in names if TABLES_FOLDER.fullmatch(name)]
    for name in names:
        training = _training_below(folder / name, depth - 1)
        if training is not None:
            return training
    return None


def _training_in(folder: Path, kind: str) -> Path | None:
    """Return a folder's training split of one kind, if it has just one."""
    by_name = _of_kind(folder, kind)
    splits = splits_among(by_name)
    if kind in TABLE_SUFFIXES and len(splits) < 2:  # It is the folder's label file.
        return None
    for role in ("training", "both"):
        names = [name for name in splits if role_of(name) == role]
        if names:
            return by_name[names[0]] if len(names) == 1 else None
    return None


def _beside_training(data: Data, role: str) -> list[Path]:
    """Return the splits with a role that lie beside the training splits among some sets."""
    paths = paths_in(data)
    fitted = {path.resolve() for path in paths}
    siblings = [_sibling(path, role) for path in paths]
    return [path for path in siblings if path is not None and path.resolve() not in fitted]


def _sibling(training: Path, role: str) -> Path | None:
    if not training.name:  # The working folder.
        training = training.absolute()
    parent = locate(training.parent).path
    kind = _FOLDER if (parent / training.name).is_dir() else training.suffix.lower()
    split = parse_split_name(training.stem if kind else training.name)
    if split is None or split.role != "training" or kind not in _KINDS:
        return None
    wanted = SplitName(role, split.subject)
    for name, path in _of_kind(parent, kind).items():
        if parse_split_name(name) == wanted:
            return training.parent / path.name
    return None


def _of_kind(folder: Path, kind: str) -> dict[str, Path]:
    """Return a folder's subfolders by their names, or its files of one suffix by their stems."""
    if kind == _FOLDER:
        return {path.name: path for path in entries(folder) if path.is_dir()}
    files = [path for path in entries(folder) if path.suffix.lower() == kind]
    return {file.stem: file for file in files if file.is_file()}
