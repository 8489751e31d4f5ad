"""Decide which images fit a bundle and which, never seen by the network, calibrate it."""

import random
from collections import defaultdict
from pathlib import Path

from demur.errors import DataError
from demur.images.example import Example
from demur.images.sets import Data, open_set

_VALIDATION_FOLDERS = ("val", "valid", "validation")
_CALIBRATION_SHARE = 0.4
_ENOUGH_CALIBRATION_IMAGES = 10_000


def fitting_and_calibration(
    data: Data, calibration: Data | None, unseen: bool
) -> tuple[list[Example], list[Example]]:
    if calibration is not None and unseen:
        raise DataError("Give either --calibration or --unseen, not both.")
    training = data if isinstance(data, list) else Path(data)
    if isinstance(training, Path) and (training / "train").is_dir() and _validation(training):
        training /= "train"
    if calibration is None and isinstance(training, Path) and training.resolve().name == "train":
        calibration = _validation(training.resolve().parent)
    examples = open_set(training)
    if calibration is not None:
        return examples, open_set(calibration)
    if unseen:
        held_out, rest = split(
            examples, min(_CALIBRATION_SHARE, _ENOUGH_CALIBRATION_IMAGES / len(examples))
        )
        return rest, held_out
    raise DataError(
        "Calibration needs images that the network never saw; on its own training images it "
        "looks surer than it is. Give them with --calibration DATA, keep them in val/ beside "
        "train/, or pass --unseen if the network was trained on none of --data."
    )


def split(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """About `share` of each class, and the rest. The split is fixed, and keeps groups whole."""
    groups: dict[object, list[Example]] = defaultdict(list)
    for row, example in enumerate(examples):
        groups[example.group or row].append(example)
    shuffled = list(groups.values())
    random.Random(0).shuffle(shuffled)
    shuffled.sort(key=lambda group: group[0].label or "")
    chosen: list[Example] = []
    rest: list[Example] = []
    for position, group in enumerate(shuffled):
        due = round((position + 1) * share) > round(position * share)
        (chosen if due else rest).extend(group)
    return chosen, rest


def _validation(folder: Path) -> Path | None:
    return next((folder / name for name in _VALIDATION_FOLDERS if (folder / name).is_dir()), None)
