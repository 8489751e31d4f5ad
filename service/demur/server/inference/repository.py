"""The models in service."""

import logging
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily

from demur.bundle.contents import AnyBundle
from demur.bundle.store import read_report
from demur.errors import BundleError, DemurError, NotFoundError
from demur.predictor import Predictor
from demur.review.sampling import ReviewSampler
from demur.review.store import ReviewStore
from demur.server.inference.resources import Resources
from demur.server.inference.served_model import ServedModel
from demur.server.inference.version import ModelVersion
from demur.server.metrics import version_gauges
from demur.system.spelling import option

log = logging.getLogger("demur")


class ModelRepository:
    """Looks the models in service up by name. A `BundleLoader` fills it.

    Attributes:
        models: The models, by name.
        rejected: The names of the bundles on disk that cannot be served.
        default_name: The model for requests that name none.
    """

    def __init__(self, resources: Resources) -> None:
        # These two are replaced and never changed, since other threads read them.
        self.models: dict[str, ServedModel] = {}
        self.rejected: frozenset[str] = frozenset()
        self.default_name = resources.settings.default_model

        self._resources = resources
        self._folders: dict[str, Path] = {}
        self._review_store: ReviewStore | None = None
        self._review: ReviewSampler | None = None
        settings = resources.settings
        if settings.review_dir:
            self._review_store = ReviewStore(Path(settings.review_dir), settings.review_mib * 2**20)
            self._review = ReviewSampler(
                self._review_store, settings.review_share, resources.metrics.count_review_image
            )
        resources.metrics.registry.register(self)

    def get(self, name: str | None) -> ServedModel:
        """Return the model of this name, or with no name the default model.

        Raises:
            NotFoundError: There is no such model, or no name is given and there is no default.
        """
        models = self.models
        if name is None:
            name = self.default_name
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
        try:
            return read_report(self._folders[name])
        except DemurError as error:
            raise NotFoundError(f"The model {name} has no report on disk.", "not_found") from error

    def serves(self, name: str, version: str) -> bool:
        """Return whether this version of a model is the one in service."""
        served_model = self.models.get(name)
        return served_model is not None and served_model.predictor.manifest.version == version

    def serve(self, bundle: AnyBundle, folder: Path) -> None:
        """Try a bundle, and put it into service in place of any earlier version.

        Raises:
            DemurError: The bundle cannot answer, or the device fails.
        """
        name = bundle.name
        version = self._warmed_up(bundle, folder)
        self._folders[name] = folder
        if name in self.models:
            self.models[name].switch_to(version)
            log.info("Model %s is now version %s.", name, bundle.manifest.version)
        else:
            served_model = ServedModel(version, self._resources, self._review)
            models = self.models | {name: served_model}
            self.models = {name: models[name] for name in sorted(models)}

        bundle_loads = self._resources.metrics.bundle_loads
        bundle_loads.labels(name, "rejected")  # Starting at zero lets a rate see the first one.
        bundle_loads.labels(name, "served").inc()

    def open(self) -> None:
        """Settle the default model, and check the settings, when the service first starts.

        A model that starts alone is the default, and stays so when others join it.

        Raises:
            DemurError: The default model is not in service, or the review folder cannot be written.
        """
        if self.default_name is None:
            if len(self.models) == 1:
                (self.default_name,) = self.models
        elif self.default_name not in self.models:
            raise DemurError(
                f"{option('default_model', self.default_name)} is not among the models: choose one "
                f"of {', '.join(self.models)}."
            )
        if self._review_store:
            self._review_store.check_writable()

    def collect(self) -> list[GaugeMetricFamily]:
        """Return the gauges of the versions in service. The registry calls this at each scrape."""
        in_service = [served_model.version.metrics for served_model in self.models.values()]
        return version_gauges(in_service, self.rejected)

    def _warmed_up(self, bundle: AnyBundle, folder: Path) -> ModelVersion:
        settings = self._resources.settings
        try:
            predictor = Predictor(
                bundle, settings.device, self._resources.threads, settings.runtime
            )
            predictor.warm_up()
            return ModelVersion(predictor, self._resources.metrics)
        except (KeyError, RuntimeError) as error:
            raise BundleError(f"The parts of the bundle {folder} do not fit: {error!r}.") from error
