"""Compute export's costliest steps once for each input, since many tests give them the same.

They are pure functions, and a result is reused only for arguments with the very same contents.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from unittest import mock

import numpy as np
import torch

from demur.export.fitting import familiarity

_results = {}


def install(monkeypatch):
    """Only export's own calls are changed, so the tests of these functions always run them."""
    for name in ("stand_ins", "self_test_images", "fit_kernel_score"):
        monkeypatch.setattr(familiarity, name, _remembered(getattr(familiarity, name)))


def suspended():
    """Return a context in which export does all of its work, for a test that two runs agree."""
    return mock.patch.dict(_results, clear=True)


def _remembered(function):
    def remembered(*arguments, **keywords):
        key = function, _contents(arguments), _contents(sorted(keywords.items()))
        if key not in _results:
            result = function(*arguments, **keywords)
            _results[key] = list(result) if isinstance(result, Iterator) else result
        return _results[key]

    return remembered


def _contents(value):
    """Return a value that is equal for arguments that hold the same."""
    if isinstance(value, torch.Tensor):
        return value.device, _contents(value.cpu().numpy())
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if is_dataclass(value):
        return tuple(_contents(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, tuple | list):
        return tuple(_contents(item) for item in value)
    return value
