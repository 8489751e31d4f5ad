"""Bring the contents of a bundle that an earlier release wrote up to date. Its files stay."""

from typing import Any

import numpy as np
import torch

from demur.bundle.serialisation import Arrays
from demur.runtime.backbone import TAPS, THUMBNAIL
from demur.runtime.session import Session
from demur.uncertainty.ood.blanks import BLANK_SCORE
from demur.uncertainty.ood.strays import far_out

Fields = dict[str, Any]
"""The contents of manifest.json."""

_BLANKS_WERE_FITTED = 1.0
"""A least contrast below this, in grey levels, can only have come from blank frames."""
_BLANK_CONTRAST = 3.0
_BLANK_LEVELS = (0, 4, 16, 128, 255)
_SAME_FEATURES = 0.98
_MAX_STRAY_BLANKS = 0.04
"""Beyond this share, blank frames were one of the things that the bundle was meant to know."""


def from_format_1(fields: Fields, arrays: Arrays, graph: bytes) -> tuple[Fields, Arrays]:
    """Return the manifest and the arrays as format 2 has them.

    The answers stay the same, except where strays had switched the flag off.
    """
    fields = dict(fields)
    arrays = {key.replace("novelty.", "ood."): array for key, array in arrays.items()}
    arrays["calibration_scores"] = arrays.pop("reference")
    fields["layout"] = _layout(fields, arrays, graph)
    if fields["task"] == "regression":
        _drop_what_regression_borrowed(fields, arrays)
    else:
        del fields["regression"]
        arrays["ood.energy_head"] = arrays["weights"]
    _forget_fitted_blanks(fields, arrays, graph)
    _discount_strays(fields, arrays)
    return fields, arrays


def _layout(fields: Fields, arrays: Arrays, graph: bytes) -> Fields:
    """Format 1 told its graph's outputs apart by their order."""
    _, *tap_widths = arrays["ood.gaussians.widths"].tolist()
    inner_layers = []
    if fields["fitting"]["layers"] > 1:
        names = [name for name in Session(graph).output_names if name not in (THUMBNAIL, TAPS)]
        for inputs, slopes in zip(names[::2], names[1::2], strict=True):
            inner_layers.append({"inputs": inputs, "slopes": slopes})
    return {"tap_widths": tap_widths, "inner_layers": inner_layers}


def _drop_what_regression_borrowed(fields: Fields, arrays: Arrays) -> None:
    """Format 1 stored a regression in a classifier's fields."""
    prior_precision = fields.pop("sampling")["prior_precision"]
    if fields["fitting"]["layers"] == 0:
        prior_precision = None
    fields["regression"] = fields["regression"] | {"prior_precision": prior_precision}
    fields["fitting"] = {"images": fields["fitting"]["images"]}
    fields["thresholds"] = {"familiarity": fields["thresholds"]["familiarity"]}
    for name in ("synsets", "calibration", "quantisation"):
        fields.pop(name, None)

    arrays["intervals.weights"] = arrays.pop("residuals")
    arrays["intervals.scores"] = arrays.pop("scores")
    # Its logits were normalised, so their energy was always zero.
    arrays["ood.energy_head"] = np.zeros_like(arrays.pop("clusters")[:1])


def _forget_fitted_blanks(fields: Fields, arrays: Arrays, graph: bytes) -> None:
    """Flag blank frames again, where a few of them had become familiar."""
    least_contrast = arrays["ood.least_contrast"]
    if least_contrast >= _BLANKS_WERE_FITTED:
        return
    if _share_of_blanks(fields["input"], arrays["ood.stored"], graph) <= _MAX_STRAY_BLANKS:
        arrays["ood.least_contrast"] = np.full_like(least_contrast, _BLANK_CONTRAST)


def _share_of_blanks(preprocessing: Fields, stored: np.ndarray, graph: bytes) -> float:
    """Estimate it from the fitting images' stored features."""
    colours = 1 if preprocessing["colour"] == "grey" else 3
    shape = (preprocessing["height"], preprocessing["width"], colours * preprocessing["frames"])
    blanks = np.array([np.full(shape, level, np.uint8) for level in _BLANK_LEVELS])
    features = Session(graph).run(blanks)[TAPS][:, -len(stored) :]
    units = features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-12)
    cosines = units @ stored.astype(np.float32)
    return float(np.mean(cosines.max(0) > _SAME_FEATURES))


def _discount_strays(fields: Fields, arrays: Arrays) -> None:
    """Take out of the calibration scores the blanks, and any strays that had set the threshold."""
    scores = arrays["calibration_scores"]
    rate = fields["thresholds"]["familiarity"]
    strays = scores > BLANK_SCORE / 2
    extreme = far_out(torch.from_numpy(scores)).numpy()
    deciding_rank = int(rate * (len(scores) + 1) + 1e-9)
    if extreme.sum() >= deciding_rank:
        strays |= extreme

    ordinary = scores[~strays]
    arrays["calibration_scores"] = ordinary
    fields["flag"] = {"score": "gaussians", "kind": "held-out", "images": len(ordinary)}
    fields["strays"] = {"calibration": int(strays.sum())}
    # Fewer scores may not reach the old rate, which would then flag nothing.
    rate = max(rate, 1 / (len(ordinary) + 1))
    fields["thresholds"] = fields["thresholds"] | {"familiarity": rate}
