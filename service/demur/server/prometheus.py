"""Adaptations of prometheus_client.

This is the only file that relies on that library's internals. Read it against the library's source
before raising the upper bound on that dependency.
"""

import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from prometheus_client import Metric, values
from prometheus_client.multiprocess import MultiProcessCollector

from demur.server.series_table import Series, SeriesTable

_lock = threading.Lock()


def keep_values_in(table: SeriesTable) -> None:
    """Have every metric that this process creates from now on keep its values in a table.

    The library's own way to share them is a folder of sparse files. They vanish when the temporary
    folder is cleaned, and a write to one kills the process when the disk is full.
    """
    values.ValueClass = partial(_TableValue, table)


class _TableValue:
    """One value of a metric, with the arguments and the methods that the library expects."""

    def __init__(
        self,
        table: SeriesTable,
        metric_type: str,
        metric: str,
        sample: str,
        label_names: Sequence[str],
        label_values: Sequence[str],
        meaning: str,
        multiprocess_mode: str = "",
    ) -> None:
        labels = tuple(sorted(zip(label_names, label_values, strict=True)))
        self._values = table.values
        self._index = table.index(Series(metric_type, metric, meaning, sample, labels))

    def inc(self, amount: float) -> None:
        with _lock:
            self._values[self._index] += amount

    def set(self, value: float) -> None:
        self._values[self._index] = value


class TableCollector:
    """Adds up the tables of all the workers at each scrape."""

    def __init__(self, tables: Sequence[SeriesTable]) -> None:
        self._tables = tables

    def collect(self) -> Iterable[Metric]:
        metrics: dict[str, Any] = {}
        for table in self._tables:
            for series, value in table.read().items():
                if series.metric not in metrics:
                    metrics[series.metric] = _summed_metric(series)
                metrics[series.metric].add_sample(series.sample, series.labels, value)
        collector: Any = MultiProcessCollector
        return list(collector._accumulate_metrics(metrics, accumulate=True))


def _summed_metric(series: Series) -> Metric:
    metric = Metric(series.metric, series.meaning, series.metric_type)
    metric._multiprocess_mode = "sum"  # type: ignore[attr-defined]
    return metric
