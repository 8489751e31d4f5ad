"""Decide which images fit a bundle and which, never seen by the network, calibrate it."""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from demur.errors import DataError
from demur.images.example import Example
from demur.images.sets import Data, open_set

_VALIDATION_FOLDERS = ("val", "valid", "validation")
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.5, 10_000
_TUNING_SHARE, _MOST_TUNING = 0.3, 3000
_FEWEST_CALIBRATION_IMAGES = 20


@dataclass(frozen=True)
class Sets:
    fitting: list[Example]
    tuning: list[Example]
    thresholds: list[Example]
    supplied: int
    """The size of the set that the user would have to enlarge to calibrate on more."""

    @property
    def labels(self) -> set[str]:
        return {
            e.label for e in self.fitting + self.tuning + self.thresholds if e.label is not None
        }


def validation_beside(data: Data, calibration: Data | None) -> tuple[Data, Data | None]:
    """Where `data` is train/ or holds it, a val/ beside that calibrates unless other data does."""
    if isinstance(data, list):
        return data, calibration
    folder = Path(data)
    if (folder / "train").is_dir() and _validation(folder):
        folder /= "train"
    if calibration is None and folder.absolute().name == "train":
        calibration = _validation(folder.absolute().parent)
    return folder, calibration


def choose_sets(
    data: Data,
    calibration: Data | None,
    unseen: bool,
    read: Callable[[Data], list[Example]] = open_set,
) -> Sets:
    if calibration is not None and unseen:
        raise DataError("Give either --calibration or --unseen, not both.")
    data, calibration = validation_beside(data, calibration)
    examples = read(data)
    if calibration is not None:
        held_out = read(calibration)
        return Sets(examples, *tuning_and_threshold_sets(held_out), len(held_out))
    if unseen:
        held_out, rest = _split(examples, min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(examples)))
        return Sets(rest, *tuning_and_threshold_sets(held_out), len(examples))
    raise DataError(
        "Calibration needs images that the network never saw; on its own training images it "
        "looks surer than it is. Give them with --calibration DATA, keep them in val/ beside "
        "train/, or pass --unseen if the network was trained on none of --data."
    )


def tuning_and_threshold_sets(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    groups = len({example.group or example for example in examples})
    if groups < _FEWEST_CALIBRATION_IMAGES:
        raise DataError(
            f"Calibration takes at least {_FEWEST_CALIBRATION_IMAGES} images, of different "
            f"groups, and has {groups}. (Splitting --data leaves it half of them.)"
        )
    return _split(examples, min(_TUNING_SHARE, _MOST_TUNING / len(examples)))


def _split(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """About `share` of each class, and the rest. The split is fixed, and keeps groups whole."""
    groups: dict[object, list[Example]] = defaultdict(list)
    for example in examples:
        groups[example.group or example].append(example)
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
