"""Adaptations of prometheus_client.

This is the only file that relies on that library's internals. Read it against the library's source
before raising the upper bound on that dependency.
"""

from prometheus_client import values


def keep_values_in_slot(slot: int) -> None:
    """Name this process's metric files after its slot, instead of its process id.

    A worker then carries on in the files of the one that it replaces. Otherwise each dead worker
    would leave files to be read at every scrape, and its gauges would be counted for ever.
    """
    values.ValueClass = values.MultiProcessValue(lambda: slot)  # type: ignore[no-untyped-call]
