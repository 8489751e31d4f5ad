"""Adaptations of prometheus_client.

This is the only file that relies on that library's internals. Read it against the library's source
before raising the upper bound on that dependency.
"""

from bisect import bisect_left
from collections.abc import Sequence

from prometheus_client import Histogram, values


def keep_values_in_slot(slot: int) -> None:
    """Name this process's metric files after its slot, instead of its process id.

    A worker then carries on in the files of the one that it replaces. Otherwise each dead worker
    would leave files to be read at every scrape, and its gauges would be counted for ever.
    """
    values.ValueClass = values.MultiProcessValue(lambda: slot)  # type: ignore[no-untyped-call]


class BatchHistogram(Histogram):
    """A histogram that can take a whole batch's observations at once."""

    def observe_all(self, amounts: Sequence[float]) -> None:
        """Observe each amount, with one write to the shared file a bucket, not two an amount."""
        self._sum.inc(sum(amounts))
        buckets = [bisect_left(self._upper_bounds, amount) for amount in amounts]
        for bucket in set(buckets):
            self._buckets[bucket].inc(buckets.count(bucket))
