"""The values of one worker's metrics, in memory that every process of the service can read.

A table belongs to a slot, and a worker carries on in the table of the one that it replaces. It is
a count of series, a number for each, and a line of JSON that names each. The count is written
last, so a worker that is killed while it adds a series leaves a sound table.
"""

import json
import logging
import mmap
import threading
from typing import BinaryIO, NamedTuple

from demur.server.memory_files import memory_file

_MAX_SERIES = 2**17
_VALUES_START = 8
# One more value takes the writes of the series that find the table full.
_NAMES_START = _VALUES_START + 8 * (_MAX_SERIES + 1)
_TABLE_BYTES = 64 * 2**20
"""Only the pages that have been written take memory."""

log = logging.getLogger("demur")


class Series(NamedTuple):
    """What one value measures."""

    metric_type: str
    metric: str
    meaning: str
    sample: str
    labels: tuple[tuple[str, str], ...]


def create_table_file() -> BinaryIO:
    """Return the file of an empty table."""
    file = memory_file("metrics")
    file.truncate(_TABLE_BYTES)
    return file


class SeriesTable:
    """A view of a table. Any process may read it, and one at a time may write.

    Attributes:
        values: The value of each series, at the place that `index` gives.
    """

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, _TABLE_BYTES)
        self._count = memoryview(self._memory)[:_VALUES_START].cast("Q")
        self.values = memoryview(self._memory)[_VALUES_START:_NAMES_START].cast("d")
        self._indices: dict[Series, int] = {}
        self._names_end = _NAMES_START
        self._lock = threading.Lock()

    def index(self, series: Series) -> int:
        """Return the place of a series among the values, and add it at zero if it is new."""
        with self._lock:
            self._read_new_names()
            if series in self._indices:
                return self._indices[series]
            index = len(self._indices)
            line = json.dumps(series).encode() + b"\n"
            end = self._names_end + len(line)
            if index == _MAX_SERIES or end > _TABLE_BYTES:
                log.warning("There are too many metrics, so one of %s is left out.", series.metric)
                return _MAX_SERIES
            self._memory[self._names_end : end] = line
            self._count[0] = index + 1
            return index

    def read(self) -> dict[Series, float]:
        """Return the present value of every series."""
        with self._lock:
            self._read_new_names()
            return {series: self.values[index] for series, index in self._indices.items()}

    def clear_gauges(self) -> None:
        """Set the gauges to zero. Unlike a count, they hold only while their worker lives."""
        for series in self.read():
            if series.metric_type == "gauge":
                self.values[self._indices[series]] = 0.0

    def _read_new_names(self) -> None:
        for index in range(len(self._indices), self._count[0]):
            end = self._memory.find(b"\n", self._names_end) + 1
            *names, labels = json.loads(self._memory[self._names_end : end])
            pairs = tuple((label, value) for label, value in labels)
            self._indices[Series._make([*names, pairs])] = index
            self._names_end = end
