"""The recipe of classification: fit, tune, calibrate and write."""

from demur.export.recipes.classification.exporting import export
from demur.export.recipes.classification.recalibration import calibrate, update

__all__ = ["OWN_OPTIONS", "calibrate", "export", "update"]

OWN_OPTIONS = frozenset(
    {"new_head", "then", "labels", "layers", "covariance", "expect_accuracy"}
    | {"precision", "max_accuracy_loss"}
    | {"gamma", "max_error", "max_miss", "max_flagged"}
)
