"""The kinds of work that wait in a model's queues. Each runs a batch, and counts its answers."""

from dataclasses import dataclass
from typing import NamedTuple

from demur.errors import DemurError
from demur.images.sources import Pixels
from demur.predictor import Arrival, Decoded, Predictor, Result, fuse_decoded
from demur.schema import Answer, Fused, Options
from demur.server.metrics import ModelMetrics


@dataclass(frozen=True, eq=False)
class ModelVersion:
    """A loaded bundle and its metrics. A request keeps the version that it began with."""

    predictor: Predictor
    metrics: ModelMetrics


class Predicting(NamedTuple):
    """An answer for each image. Requests with the same version and options can share a batch."""

    version: ModelVersion
    options: Options

    def run(self, images: list[Decoded]) -> list[Result]:
        """Return an answer or an error for each image."""
        results = self.version.predictor.predict_decoded(images, self.options)
        answers = [result for result in results if not isinstance(result, DemurError)]
        _record(self.version, answers, len(answers))
        return results


@dataclass(frozen=True)
class Sifting:
    """A cascade's first stage. Requests with the same version and options can share a batch."""

    version: ModelVersion
    options: Options

    def run(self, images: list[Decoded]) -> list[Answer | None]:
        """Return an answer for each image, or None where it is to be passed on."""
        results = self.version.predictor.predict_first_stage(images, self.options)
        _record(self.version, [result for result in results if result is not None], len(images))
        return results


@dataclass(frozen=True, eq=False)
class Fusing:
    """One answer for all the views of one request. Each view is a job, and takes a job's room.

    No instance equals another, so a request has its batch to itself. For the same reason the
    batcher never takes it for work that it has timed, and never runs it on the event loop.
    """

    versions: list[ModelVersion]
    options: Options
    arrival: Arrival

    def run(self, views: list[list[Pixels]]) -> list[Fused | DemurError]:
        """Return the same result for every view. A view has its pixels for each model."""
        predictors = [version.predictor for version in self.versions]
        pixels_by_model = list(zip(*views, strict=True))
        result = fuse_decoded(predictors, pixels_by_model, self.arrival, self.options)
        if not isinstance(result, DemurError):
            self._record(result, len(views))
        return [result] * len(views)

    def _record(self, answer: Fused, view_count: int) -> None:
        self.versions[0].metrics.record_batch([answer], view_count)
        # The drift alert expects single images. The answer's own familiarity is a median, whose
        # distribution is not uniform.
        for version in self.versions:
            name = version.predictor.name
            own_views = [view for view in answer["views"] if view["model"] == name]
            version.metrics.record_familiarity([view["familiarity"] for view in own_views])


def _record(version: ModelVersion, answers: list[Answer], image_count: int) -> None:
    if answers:
        version.metrics.record_batch(answers, image_count)
        version.metrics.record_familiarity([answer["familiarity"] for answer in answers])
