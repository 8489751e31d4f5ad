"""The models in service, kept up to date with the bundles on disk."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily

from demur.bundle.store import bundle_name, find_bundles, read_bundle, read_report
from demur.errors import DemurError, NotFoundError
from demur.predictor import Predictor
from demur.server.inference.decoders import Decoders
from demur.server.inference.served_model import ServedModel, Version
from demur.server.metrics import Metrics
from demur.server.review_sampling import Review
from demur.server.settings import Settings

Stamp = list[tuple[str, int, int, int]]

log = logging.getLogger("demur")


class ModelRepository:
    def __init__(
        self, settings: Settings, threads: int, decoders: Decoders, metrics: Metrics
    ) -> None:
        self.pipelines: dict[str, ServedModel] = {}
        """Replaced, never changed, since another thread reads it."""
        self._settings, self._threads = settings, threads
        self._decoders, self._metrics = decoders, metrics
        self._review = Review(settings, metrics) if settings.review_dir else None
        self._stamps: dict[Path, Stamp] = {}
        self._rejected: frozenset[str] = frozenset()
        for folder in find_bundles(settings.path):
            self._stamps[folder] = _stamp(folder)
            self._load(folder)
        metrics.registry.register(self)

    def __getitem__(self, name: str | None) -> ServedModel:
        pipelines = self.pipelines
        if name is None and len(pipelines) == 1:
            (name,) = pipelines
        if name in pipelines:
            return pipelines[name]
        cause = "Several models are in service" if name is None else f"There is no model {name!r}"
        raise NotFoundError(
            f"{cause}: use /v1/models/NAME/predict with one of {', '.join(pipelines)}.",
            "unknown_model",
        )

    def report(self, name: str) -> bytes:
        """As it is on disk now."""
        name = self[name].version.predictor.name
        try:
            return read_report(next(f for f in list(self._stamps) if bundle_name(f) == name))
        except DemurError:
            raise NotFoundError(f"The model {name} has no report on disk.", "not_found") from None

    def watch(self, on_change: Callable[[], None]) -> None:
        def keep_looking() -> None:
            while True:
                time.sleep(self._settings.reload_seconds)
                with suppress(OSError):  # A network's file system may be away for a while.
                    self._look(on_change)

        threading.Thread(target=keep_looking, name="reload", daemon=True).start()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """What holds for the version in service. As shared gauges, these would outlive it."""
        info, rejected, flags, expected, allowed = families = [
            GaugeMetricFamily(f"demur_{name}", meaning, labels=["model", *labels])
            for name, meaning, *labels in (
                ("model_info", "The version in service.", "version"),
                ("bundle_rejected", "1 while the bundle on disk cannot be served."),
                ("expected_share", "Of images flagged, by calibration.", "reason"),
                ("familiarity_expected", "The share of familiar images in a band.", "up_to"),
                ("familiarity_allowed", "The largest share in a band that is no drift.", "up_to"),
            )
        ]
        for name in self._rejected | self.pipelines.keys():
            rejected.add_metric([name], name in self._rejected)
        for name, pipeline in self.pipelines.items():
            predictor, metrics = pipeline.version
            info.add_metric([name, predictor.manifest.version], 1)
            for reason, share in predictor.manifest.expected_flags.items():
                flags.add_metric([name, reason], share)
            for band in metrics.bands:
                expected.add_metric([name, f"{band.level:g}"], band.expected)
                allowed.add_metric([name, f"{band.level:g}"], band.allowed)
        return iter(families)

    def _look(self, on_change: Callable[[], None]) -> None:
        # With no bundle left in a folder of bundles, `find_bundles` names the folder itself.
        found = filter(_stamp, find_bundles(self._settings.path))
        for folder in {*self._stamps, *found}:
            name, stamp = bundle_name(folder), _stamp(folder)
            if stamp == self._stamps.get(folder):
                continue
            self._stamps[folder] = stamp
            if not stamp and name not in self.pipelines:  # It was never served, and has gone.
                self._rejected -= {name}
                continue
            try:
                self._load(folder)
            except Exception as error:  # Whatever is wrong with it, the old version carries on.
                log.error("Not serving what is now in %s. %s", folder, error)
                self._metrics.loads.labels(name, "rejected").inc()
                self._rejected |= {name}
            else:
                self._rejected -= {name}
                on_change()

    def _load(self, folder: Path) -> None:
        bundle = read_bundle(folder)
        name, version = bundle.name, bundle.manifest.version
        pipeline = self.pipelines.get(name)
        if pipeline and pipeline.version.predictor.manifest.version == version:
            return
        try:
            predictor = Predictor(bundle, self._settings.device, self._threads)
            ready = Version.warmed(predictor, self._metrics)
        except (KeyError, RuntimeError) as error:
            raise DemurError(f"The parts of the bundle {folder} do not fit: {error!r}.") from None
        if pipeline:
            pipeline.take_up(ready)
            log.info("Model %s is now version %s.", name, version)
        else:
            seconds = self._settings.queue_seconds
            pipeline = ServedModel(ready, self._decoders, self._metrics, seconds, self._review)
            self.pipelines = self.pipelines | {name: pipeline}
        self._metrics.loads.labels(name, "rejected")
        self._metrics.loads.labels(name, "served").inc()


def _stamp(folder: Path) -> Stamp:
    """Changes when any of a bundle's files does."""
    stamp = []
    for file in sorted(folder.glob("*")):
        with suppress(OSError):
            if file.suffix in (".json", ".onnx", ".npz", ".pb"):
                status = file.stat()
                stamp.append((file.name, status.st_ino, status.st_size, status.st_ctime_ns))
    return stamp
