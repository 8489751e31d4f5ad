"""How much of the benchmark to run."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """What the command line chose."""

    backbones: Sequence[str]
    only_sets: Sequence[str] | None
    splits: int
    repeats: int
    """How many splits the false alarms are measured over."""
    peers: bool
    gram: bool

    def sets(self, usual: Sequence[str]) -> list[str]:
        """Return those of a part's familiar sets that were chosen."""
        return [name for name in usual if self.only_sets is None or name in self.only_sets]
