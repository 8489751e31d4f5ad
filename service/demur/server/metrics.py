"""What Prometheus scrapes. Counts add up over workers, and over replicas."""

import collections
from bisect import bisect
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily

from demur.predictor import Predictor
from demur.schema import Answer
from demur.server.prometheus import TableCollector
from demur.server.series_table import SeriesTable
from demur.uncertainty.ood.drift import bands

_OTHER_CLASSES = "(other)"
_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_VERDICTS = ("accepted", "ambiguous", "unfamiliar", "ambiguous_and_unfamiliar")
_IMAGE_STAGES = ("decode", "queue", "total")
_BATCH_STAGES = ("features", "uncertainty")
_WATCHED_STATUSES = (200, 500, 503)


class Metrics:
    """The service's metrics.

    Args:
        tables: Where every worker keeps its values, if there is a supervisor.
    """

    def __init__(self, tables: Sequence[SeriesTable] = ()) -> None:
        self.registry = CollectorRegistry()
        self._own_registry: CollectorRegistry | None = self.registry
        if tables:
            # The collector reads every worker's values, so this worker must not register its own.
            self.registry.register(TableCollector(tables))
            self._own_registry = None

        requests = self._counter("requests", "HTTP requests.", "route", "status")
        # Looking up a label set costs more than counting does.
        self.request_counter = cache(requests.labels)
        self.predictions = self._counter("predictions", "Images answered.", "model", "verdict")
        self.classes = self._counter("classes", "Images by their best guess.", "model", "class")
        self.familiarity = self._counter("familiarity", "Images by familiarity.", "model", "up_to")
        self.cascade = self._counter(
            "cascade_answers", "A cascade's answers, by the stage that gave them.", "model", "stage"
        )
        self.bundle_loads = self._counter(
            "bundle_loads", "Bundles that a worker tried.", "model", "result"
        )
        self._review_images = self._counter(
            "review_images", "Images chosen for review.", "model", "result"
        )
        self.stages = self._histogram(
            "stage_seconds",
            "Time in each stage: features and uncertainty per batch, the others per image.",
            _SECONDS,
            "model",
            "stage",
        )
        self.batch_size = self._histogram(
            "batch_size", "Images run together.", _BATCH_SIZES, "model"
        )
        self.queue_depth = self._gauge(
            "queue_depth", "Decoded images waiting for the network.", "model"
        )
        self.workers = self._gauge("workers", "Worker processes that are serving.")
        self.replacements = self._counter("worker_replacements", "Workers that replaced another.")

    def expect_requests(self, routes: Iterable[str]) -> None:
        """Start these routes' counters at zero, so that a rate sees the first of each status."""
        for route in routes:
            for status in _WATCHED_STATUSES:
                self.request_counter(route, status)

    def count_review_image(self, model: str, result: str) -> None:
        """Count an image that was chosen for review."""
        self._review_images.labels(model, result).inc()

    def exposition(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"demur_{name}", meaning, labels, registry=self._own_registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"demur_{name}", meaning, labels, registry=self._own_registry)

    def _histogram(
        self, name: str, meaning: str, buckets: Sequence[float], *labels: str
    ) -> Histogram:
        return Histogram(
            f"demur_{name}", meaning, labels, registry=self._own_registry, buckets=buckets
        )


class ModelMetrics:
    """The series of one version of a model. All start at zero, so that rates see a first event."""

    def __init__(self, metrics: Metrics, predictor: Predictor) -> None:
        model = predictor.name
        manifest = predictor.manifest
        self.predictor = predictor
        self.bands = bands(manifest.flag.images, manifest.strays.calibration)
        self._band_edges = [band.edge for band in self.bands]
        self._band_counters = [
            metrics.familiarity.labels(model, f"{band.level:g}") for band in self.bands
        ]
        self._verdict_counters = {
            verdict: metrics.predictions.labels(model, verdict) for verdict in _VERDICTS
        }
        self._stages = {
            stage: metrics.stages.labels(model, stage) for stage in _IMAGE_STAGES + _BATCH_STAGES
        }
        self._batch_size = metrics.batch_size.labels(model)
        stages = (1, 2) if predictor.task.is_cascade else ()
        self._stage_counters = {stage: metrics.cascade.labels(model, stage) for stage in stages}
        self._class_counters = [
            metrics.classes.labels(model, _OTHER_CLASSES if label is None else label)
            for label in predictor.task.counted_classes
        ]

    def record_batch(self, answers: Sequence[Answer], image_count: int) -> None:
        """Count the answers, of which there is at least one, for images that were run together."""
        self._batch_size.observe(image_count)
        self._record_latencies(answers)
        self._record_verdicts(answers)

    def record_familiarity(self, familiarities: Iterable[float]) -> None:
        """Count images in the bands that the drift alert reads."""
        indices = [bisect(self._band_edges, familiarity) for familiarity in familiarities]
        _increment([self._band_counters[index] for index in indices])

    def _record_latencies(self, answers: Sequence[Answer]) -> None:
        latencies: list[Any] = [answer["latency_ms"] for answer in answers]
        for stage in _BATCH_STAGES:
            self._stages[stage].observe(latencies[0][stage] / 1e3)
        for stage in _IMAGE_STAGES:
            for latency in latencies:
                self._stages[stage].observe(latency[stage] / 1e3)

    def _record_verdicts(self, answers: Sequence[Any]) -> None:
        counters = []
        for answer in answers:
            verdict = "_and_".join(answer["reasons"]) or "accepted"
            counters.append(self._verdict_counters[verdict])
            if self._class_counters:
                counters.append(self._class_counters[answer["class_index"]])
            if "stage" in answer:
                counters.append(self._stage_counters[answer["stage"]])
        _increment(counters)


def version_gauges(
    in_service: Sequence[ModelMetrics], rejected: frozenset[str]
) -> list[GaugeMetricFamily]:
    """Return the gauges that describe the versions now in service.

    They are made afresh for each scrape, since in the shared tables they would outlive a version.

    Args:
        in_service: The metrics of each model's present version.
        rejected: The names of the models whose bundles on disk cannot be served.
    """
    info = _model_gauge("model_info", "The version in service.", "version")
    rejections = _model_gauge("bundle_rejected", "1 while the bundle on disk cannot be served.")
    flags = _model_gauge("expected_share", "Of images flagged, by calibration.", "reason")
    expected = _model_gauge(
        "familiarity_expected", "The share of familiar images in a band.", "up_to"
    )
    allowed = _model_gauge(
        "familiarity_allowed", "The largest share in a band that is no drift.", "up_to"
    )
    for name in rejected:
        rejections.add_metric([name], 1)
    for model in in_service:
        name = model.predictor.name
        manifest = model.predictor.manifest
        if name not in rejected:
            rejections.add_metric([name], 0)
        info.add_metric([name, manifest.version], 1)
        for reason, share in manifest.expected_flags.items():
            flags.add_metric([name, reason], share)
        for band in model.bands:
            expected.add_metric([name, f"{band.level:g}"], band.expected)
            allowed.add_metric([name, f"{band.level:g}"], band.allowed)
    return [info, rejections, flags, expected, allowed]


def _model_gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"demur_{name}", meaning, labels=["model", *labels])


def _increment(counters: list[Counter]) -> None:
    """Add one to a counter for each time that it is listed, with one write for each counter."""
    for counter, count in collections.Counter(counters).items():
        counter.inc(count)
