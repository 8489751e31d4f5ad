from dataclasses import dataclass

import numpy as np

from demur.datasets.example import Example
from demur.datasets.ledger import DataLedger, Role, one_per_group


@dataclass
class Table:
    examples: list[Example]
    digests: np.ndarray

    def rows(self, which):
        return Table([self.examples[row] for row in np.flatnonzero(which)], self.digests[which])


def images(*pairs):
    """Each is a digest and a group, and is named by its position."""
    examples = [Example(str(row), None, group=group) for row, (_, group) in enumerate(pairs)]
    return Table(examples, np.array([digest for digest, _ in pairs], np.uint32))


def test_a_duplicate_or_a_shared_group_relates_a_whole_group():
    ledger = DataLedger().record(Role.FITTING, images((1, None), (2, "burst")))
    new = images((1, None), (3, "burst"), (1, "part"), (4, "part"), (5, "other"), (6, None))
    assert ledger.overlaps(new, Role.FITTING).tolist() == [True, True, True, True, False, False]
    assert not ledger.overlaps(new, Role.TUNING, Role.CALIBRATION).any()


def test_one_image_stands_for_its_duplicates_and_its_group():
    found = one_per_group(images((7, None), (7, None), (9, "a"), (8, "a"), (5, None), (8, "b")))
    assert [example.name for example in found.examples] == ["0", "3", "4"]
