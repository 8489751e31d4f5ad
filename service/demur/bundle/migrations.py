"""Bring the contents of a bundle that an earlier release wrote up to date. Its files stay."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from demur.bundle.manifest import Manifest, Strays
from demur.runtime.session import Session
from demur.uncertainty.ood.score import BLANK_SCORE
from demur.uncertainty.ood.strays import far_out

Arrays = dict[str, NDArray[Any]]

_BLANKS_WERE_FITTED = 1.0
"""A least contrast below this, in grey levels, can only have come from blank frames."""
_BLANK_CONTRAST = 3.0
_BLANK_LEVELS = (0, 4, 16, 128, 255)
_SAME_FEATURES = 0.98
_MOST_STRAY_BLANKS = 0.04
"""Beyond this share, blank frames were one of the things that the bundle was meant to know."""


def from_format_1(manifest: Manifest, arrays: Arrays, graph: bytes) -> tuple[Manifest, Arrays]:
    """Undo what strays did to the flag. A bundle that had none is unchanged."""
    least_contrast = arrays["novelty.least_contrast"]
    fitted_blanks = least_contrast < _BLANKS_WERE_FITTED
    if fitted_blanks and _share_of_blanks(manifest, arrays, graph) <= _MOST_STRAY_BLANKS:
        least_contrast = np.full_like(least_contrast, _BLANK_CONTRAST)

    scores = arrays["reference"]
    strays = scores > BLANK_SCORE / 2
    extreme = far_out(torch.from_numpy(scores)).numpy()
    deciding_rank = int(manifest.thresholds.familiarity * (len(scores) + 1) + 1e-9)
    if extreme.sum() >= deciding_rank:
        strays |= extreme

    manifest = manifest.model_copy(update={"strays": Strays(calibration=int(strays.sum()))})
    # Fewer scores may not reach the old rate, which would then flag nothing.
    rate = max(manifest.thresholds.familiarity, 1 / (manifest.familiarity_scores + 1))
    thresholds = manifest.thresholds.model_copy(update={"familiarity": rate})
    mended = {"reference": scores[~strays], "novelty.least_contrast": least_contrast}
    return manifest.model_copy(update={"thresholds": thresholds}), arrays | mended


def _share_of_blanks(manifest: Manifest, arrays: Arrays, graph: bytes) -> float:
    """Estimate it from the fitting images' stored features."""
    stored = arrays["novelty.stored"].astype(np.float32)
    blanks = np.array([np.full(manifest.input.shape, level, np.uint8) for level in _BLANK_LEVELS])
    features = Session(graph).run(blanks)[1][:, -len(stored) :]
    units = features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-12)
    return float(np.mean((units @ stored).max(0) > _SAME_FEATURES))
