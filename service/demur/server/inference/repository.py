"""The models in service, kept up to date with the bundles on disk."""

import contextvars
import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily

from demur.bundle.locations import bundle_name, find_bundles, locate
from demur.bundle.store import read_bundle, read_report
from demur.errors import DemurError, NotFoundError
from demur.predictor import Predictor
from demur.review.sampling import ReviewSampler
from demur.review.store import ReviewStore
from demur.server.inference.decoders import Decoders
from demur.server.inference.jobs import ModelVersion
from demur.server.inference.served_model import ServedModel
from demur.server.metrics import Metrics, ModelMetrics, version_gauges
from demur.server.settings import Settings

_BUNDLE_SUFFIXES = (".json", ".onnx", ".npz", ".pb")

log = logging.getLogger("demur")


class ModelRepository:
    """Loads the bundles that the settings name, and looks their models up by name.

    Raises:
        DemurError: A bundle cannot be served, or the review folder cannot be written.
    """

    def __init__(
        self, settings: Settings, threads: int, decoders: Decoders, metrics: Metrics
    ) -> None:
        # These two are replaced and never changed, since other threads read them.
        self.models: dict[str, ServedModel] = {}
        self._rejected: frozenset[str] = frozenset()

        self._settings = settings
        self._threads = threads
        self._decoders = decoders
        self._metrics = metrics
        self._review = _open_review(settings, metrics)
        self._stamps: dict[Path, list[_FileStamp]] = {}
        for folder in find_bundles(settings.path).bundles or [locate(settings.path)]:
            self._stamps[folder] = _stamp(folder)
            self._load(folder)
        metrics.registry.register(self)

    def get(self, name: str | None) -> ServedModel:
        """Return the model of this name, or with no name the only model.

        Raises:
            NotFoundError: There is no such model, or there are several and no name is given.
        """
        models = self.models
        if name is None and len(models) == 1:
            (name,) = models
        if name in models:
            return models[name]
        cause = "Several models are in service" if name is None else f"There is no model {name!r}"
        raise NotFoundError(
            f"{cause}: use /v1/models/NAME/predict with one of {', '.join(models)}.",
            "unknown_model",
        )

    def read_report(self, name: str) -> bytes:
        """Return a model's report as it is on disk now, or raise NotFoundError."""
        name = self.get(name).predictor.name
        folders = list(self._stamps)  # Another thread may add to it.
        folder = next(folder for folder in folders if bundle_name(folder) == name)
        try:
            return read_report(folder)
        except DemurError as error:
            raise NotFoundError(f"The model {name} has no report on disk.", "not_found") from error

    def watch(self, on_change: Callable[[Iterable[str]], None]) -> None:
        """Start a thread that loads new bundles, and then calls `on_change` with all the names."""
        # The context holds the spelling of options, for the errors that the thread logs.
        context = contextvars.copy_context()
        thread = threading.Thread(
            target=context.run, args=(self._poll_forever, on_change), name="reload", daemon=True
        )
        thread.start()

    def collect(self) -> list[GaugeMetricFamily]:
        """Return the gauges of the versions in service. The registry calls this at each scrape."""
        in_service = [served_model.version.metrics for served_model in self.models.values()]
        return version_gauges(in_service, self._rejected)

    def _poll_forever(self, on_change: Callable[[Iterable[str]], None]) -> None:
        while True:
            time.sleep(self._settings.reload_seconds)
            with suppress(OSError, DemurError):  # A network's file system may be away for a while.
                for folder in self._folders_to_poll():
                    if self._reload_if_changed(folder):
                        on_change(self.models)

    def _folders_to_poll(self) -> set[Path]:
        found = find_bundles(self._settings.path).bundles
        return {*self._stamps, *found}

    def _reload_if_changed(self, folder: Path) -> bool:
        """Return whether the folder has changed, and what it now holds is in service."""
        stamp = _stamp(folder)
        if stamp == self._stamps.get(folder):
            return False
        self._stamps[folder] = stamp

        name = bundle_name(folder)
        if not stamp and name not in self.models:  # It was never served, and has gone.
            self._rejected -= {name}
            return False
        try:
            self._load(folder)
        except Exception as error:  # Whatever is wrong with it, the old version carries on.
            log.error("Not serving what is now in %s. %s", folder, error)
            self._metrics.bundle_loads.labels(name, "rejected").inc()
            self._rejected |= {name}
            return False
        self._rejected -= {name}
        return True

    def _load(self, folder: Path) -> None:
        bundle = read_bundle(folder)
        name = bundle.name
        served_model = self.models.get(name)
        if served_model and served_model.predictor.manifest.version == bundle.manifest.version:
            return
        try:
            settings = self._settings
            predictor = Predictor(bundle, settings.device, self._threads, settings.runtime)
            predictor.warm_up()
            version = ModelVersion(predictor, ModelMetrics(self._metrics, predictor))
        except (KeyError, RuntimeError) as error:
            raise DemurError(f"The parts of the bundle {folder} do not fit: {error!r}.") from error

        if served_model:
            served_model.switch_to(version)
            log.info("Model %s is now version %s.", name, bundle.manifest.version)
        else:
            served_model = ServedModel(
                version, self._decoders, self._metrics, self._settings.queue_seconds, self._review
            )
            self.models = self.models | {name: served_model}
        # Starting at zero lets a rate see the first rejection.
        self._metrics.bundle_loads.labels(name, "rejected")
        self._metrics.bundle_loads.labels(name, "served").inc()


@dataclass(frozen=True)
class _FileStamp:
    name: str
    inode: int
    size: int
    changed_ns: int


def _stamp(folder: Path) -> list[_FileStamp]:
    """Return a value that changes when any of a bundle's files does."""
    stamps = []
    for file in sorted(folder.glob("*")):
        if file.suffix in _BUNDLE_SUFFIXES:
            with suppress(OSError):
                status = file.stat()
                stamp = _FileStamp(file.name, status.st_ino, status.st_size, status.st_ctime_ns)
                stamps.append(stamp)
    return stamps


def _open_review(settings: Settings, metrics: Metrics) -> ReviewSampler | None:
    if not settings.review_dir:
        return None
    store = ReviewStore(Path(settings.review_dir), settings.review_mib * 2**20)
    return ReviewSampler(store, settings.review_share, metrics.count_review_image)
