"""What Prometheus scrapes. Counts add up over workers, and over replicas."""

import os
from bisect import bisect, bisect_left
from collections import Counter as Tally
from collections.abc import Sequence
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, values
from prometheus_client.multiprocess import MultiProcessCollector

from demur.bundle.manifest import MOST_CLASSES_COUNTED
from demur.predictor import Predictor
from demur.schema import Answer
from demur.uncertainty.ood.drift import bands

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
OTHER_CLASSES = "(other)"
_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_VERDICTS = ("accepted", "ambiguous", "unfamiliar", "ambiguous_and_unfamiliar")


def keep_values_in_slot(slot: int) -> None:
    """A worker carries on in the files of the one it replaces, so dead workers leave none."""
    values.ValueClass = values.MultiProcessValue(lambda: slot)  # type: ignore[no-untyped-call]


class _Histogram(Histogram):
    def observe_all(self, amounts: Sequence[float]) -> None:
        """One write to the shared file for each bucket, instead of two for each amount."""
        self._sum.inc(sum(amounts))
        buckets = [bisect_left(self._upper_bounds, amount) for amount in amounts]
        for bucket in set(buckets):
            self._buckets[bucket].inc(buckets.count(bucket))


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        shared = SHARED_FOLDER_VARIABLE in os.environ
        if shared:
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
        own = None if shared else self.registry

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"demur_{name}", meaning, labels, registry=own)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"demur_{name}", meaning, labels, registry=own, multiprocess_mode="sum")

        def histogram(
            name: str, meaning: str, buckets: Sequence[float], *labels: str
        ) -> _Histogram:
            return _Histogram(f"demur_{name}", meaning, labels, registry=own, buckets=buckets)

        # Looking up a label set costs more than counting does.
        self.requests = cache(counter("requests", "HTTP requests.", "route", "status").labels)
        self.predictions = counter("predictions", "Images answered.", "model", "verdict")
        self.classes = counter("classes", "Images by their best guess.", "model", "class")
        self.familiarity = counter("familiarity", "Images by familiarity.", "model", "up_to")
        self.loads = counter("bundle_loads", "Bundles that a worker tried.", "model", "result")
        self.reviews = counter("review_images", "Images chosen for review.", "model", "result")
        self.stages = histogram(
            "stage_seconds",
            "Time in each stage: features and uncertainty per batch, the others per image.",
            _SECONDS,
            "model",
            "stage",
        )
        self.batch_size = histogram(
            "batch_size", "Images run together.", (1, 2, 4, 8, 16, 32, 64), "model"
        )
        self.queue_depth = gauge("queue_depth", "Decoded images waiting for the network.", "model")
        self.workers = gauge("workers", "Worker processes.")
        self.workers.set(1)

    def exposition(self) -> bytes:
        return generate_latest(self.registry)


class ModelMetrics:
    """One version's series. All exist from the start, so that rates see the first event."""

    def __init__(self, metrics: Metrics, predictor: Predictor) -> None:
        model, manifest = predictor.name, predictor.manifest
        self._verdicts = {name: metrics.predictions.labels(model, name) for name in _VERDICTS}
        self._of_images, self._of_batches = (
            {stage: metrics.stages.labels(model, stage) for stage in stages}
            for stages in (("decode", "queue", "total"), ("features", "uncertainty"))
        )
        self._batch_size = metrics.batch_size.labels(model)
        self.bands = bands(manifest.familiarity_scores, manifest.strays.calibration)
        self._edges = [band.edge for band in self.bands]
        self._bands = [metrics.familiarity.labels(model, f"{b.level:g}") for b in self.bands]
        self._classes: list[Counter] = []
        if not manifest.regression:
            common = manifest.calibration and manifest.calibration.common_classes
            named = set(common or range(MOST_CLASSES_COUNTED))
            self._classes = [
                metrics.classes.labels(model, label if index in named else OTHER_CLASSES)
                for index, label in enumerate(manifest.labels)
            ]

    def record(self, batch: Sequence[Answer]) -> None:
        if not batch:
            return
        self._batch_size.observe(len(batch))
        latencies: list[Any] = [answer["latency_ms"] for answer in batch]
        for stage, histogram in self._of_batches.items():
            histogram.observe(latencies[0][stage] / 1e3)
        for stage, histogram in self._of_images.items():
            histogram.observe_all([latency[stage] / 1e3 for latency in latencies])
        counters = []
        for answer in batch:
            counters.append(self._verdicts["_and_".join(answer["reasons"]) or "accepted"])
            counters.append(self._bands[bisect(self._edges, answer["familiarity"])])
            if "class_index" in answer:
                counters.append(self._classes[answer["class_index"]])  # type: ignore[typeddict-item]
        for counter, count in Tally(counters).items():
            counter.inc(count)
