"""Find the validation set of data that is kept as a folder for each split."""

from collections.abc import Sequence
from pathlib import Path

from demur.datasets.sets import Data, Part, parts_of
from demur.datasets.split_names import Split, split_named


def validation_beside(data: Data, calibration: Data | None) -> tuple[Data, Data | None]:
    """Where a set is train/ or holds it, a val/ beside that calibrates unless other data does."""
    parts = [_training_part(part) for part in parts_of(data)]
    if calibration is not None:
        return parts, calibration
    folders = [Path(part).absolute() for part in parts if not isinstance(part, list)]
    fitted = {folder.resolve() for folder in folders}
    beside = [validation for folder in folders for validation in _validation_for(folder)]
    return parts, [folder for folder in beside if folder.resolve() not in fitted] or None


def _training_part(part: Part) -> Part:
    if isinstance(part, list) or not Path(part).is_dir():
        return part
    training = [folder for folder in Path(part).glob("*/") if _validation_for(folder)]
    return training[0] if len(training) == 1 else part


def _validation_for(folder: Path) -> Sequence[Path]:
    """At most one folder. A test set is never taken, since it must stay unused to be a test."""
    split = split_named(folder.name)
    if split is None or split.role != "training" or not folder.is_dir():
        return []
    wanted = Split("validation", split.subject)
    siblings = sorted(folder.parent.glob("*/"))
    return [sibling for sibling in siblings if split_named(sibling.name) == wanted][:1]
