"""What Prometheus scrapes."""

import os
from collections.abc import Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, values
from prometheus_client.multiprocess import MultiProcessCollector

from demur.schema import Answer

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_VERDICTS = ("accepted", "ambiguous", "unfamiliar", "ambiguous_and_unfamiliar")


def keep_values_in_slot(slot: int) -> None:
    """A worker carries on in the files of the one it replaces, so dead workers leave none."""
    values.ValueClass = values.MultiProcessValue(lambda: slot)  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        shared = SHARED_FOLDER_VARIABLE in os.environ
        if shared:
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        own = None if shared else self._registry
        requests = Counter(
            "demur_requests", "HTTP requests answered.", ["route", "status"], registry=own
        )
        # Looking up a label set costs more than counting does.
        self.requests = cache(requests.labels)
        self.predictions = Counter(
            "demur_predictions", "Images classified.", ["model", "verdict"], registry=own
        )
        self.stages = Histogram(
            "demur_stage_seconds",
            "Time in each stage: features and uncertainty per batch, the others per image.",
            ["model", "stage"],
            buckets=_SECONDS,
            registry=own,
        )
        self.batch_size = Histogram(
            "demur_batch_size",
            "Images run through the network together.",
            ["model"],
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=own,
        )
        self.queue_depth = Gauge(
            "demur_queue_depth",
            "Decoded images waiting for the network.",
            ["model"],
            multiprocess_mode="sum",
            registry=own,
        )

    def exposition(self) -> bytes:
        return generate_latest(self._registry)


class ModelMetrics:
    """One model's series. All exist from the start, so that rates see the first event."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self._verdicts = {name: metrics.predictions.labels(model, name) for name in _VERDICTS}
        self._decode, self._queue, self._features, self._uncertainty, self._total = (
            metrics.stages.labels(model, stage)
            for stage in ("decode", "queue", "features", "uncertainty", "total")
        )
        self._batch_size = metrics.batch_size.labels(model)
        self.queue_depth = metrics.queue_depth.labels(model)
        self.queue_depth.set(0)

    def record(self, batch: Sequence[Answer]) -> None:
        if not batch:
            return
        self._batch_size.observe(len(batch))
        self._features.observe(batch[0]["latency_ms"]["features"] / 1e3)
        self._uncertainty.observe(batch[0]["latency_ms"]["uncertainty"] / 1e3)
        verdicts = []
        for prediction in batch:
            latency = prediction["latency_ms"]
            self._decode.observe(latency["decode"] / 1e3)
            self._queue.observe(latency["queue"] / 1e3)
            self._total.observe(latency["total"] / 1e3)
            verdicts.append("_and_".join(prediction["reasons"]) or "accepted")
        for verdict in set(verdicts):
            self._verdicts[verdict].inc(verdicts.count(verdict))
