from types import SimpleNamespace

import numpy as np

from demur.datasets.example import Example
from demur.datasets.ledger import marks, one_per_group, overlaps


def images(*pairs):
    examples = [Example("", None, group=group) for _, group in pairs]
    return SimpleNamespace(examples=examples, digests=np.array([d for d, _ in pairs], np.uint32))


def test_a_duplicate_or_a_shared_group_relates_a_whole_group():
    used = marks(images((1, None), (2, "burst")))
    new = images((1, None), (3, "burst"), (1, "part"), (4, "part"), (5, "other"), (6, None))
    assert overlaps(new, used).tolist() == [True, True, True, True, False, False]


def test_one_image_stands_for_its_duplicates_and_its_group():
    found = one_per_group(images((7, None), (7, None), (9, "a"), (8, "a"), (5, None), (8, "b")))
    assert found.tolist() == [True, False, False, True, True, False]
