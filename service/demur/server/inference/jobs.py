"""The kinds of work that wait in a model's queues. Each runs a batch, and counts its answers."""

from dataclasses import dataclass
from typing import NamedTuple

from demur.errors import DemurError
from demur.images.sources import Pixels
from demur.predictor import Arrival, Decoded, Result, fuse_decoded
from demur.schema import Answer, Fused, Options
from demur.server.inference.version import ModelVersion


class Predicting(NamedTuple):
    """An answer for each image. Requests with the same version and options can share a batch."""

    version: ModelVersion
    options: Options

    def run(self, images: list[Decoded]) -> list[Result]:
        """Return an answer or an error for each image."""
        results = self.version.predictor.predict_decoded(images, self.options)
        answers = [result for result in results if not isinstance(result, DemurError)]
        self.version.record(answers, len(answers))
        return results


@dataclass(frozen=True)
class Sifting:
    """A cascade's first stage. Requests with the same version and options can share a batch."""

    version: ModelVersion
    options: Options

    def run(self, images: list[Decoded]) -> list[Answer | None]:
        """Return an answer for each image, or None where it is to be passed on."""
        results = self.version.predictor.predict_first_stage(images, self.options)
        answers = [result for result in results if result is not None]
        self.version.record(answers, len(images))
        return results


@dataclass(frozen=True)
class Views:
    """The decoded views of one object."""

    pixels_by_model: list[list[Pixels]]
    arrival: Arrival

    @property
    def count(self) -> int:
        """How many views there are."""
        return len(self.pixels_by_model[0])


@dataclass(frozen=True, eq=False)
class Fusing:
    """One answer for all the views of an object.

    No instance equals another, since the work grows with the views. So a request has its batch to
    itself, and that always runs on a thread.
    """

    versions: list[ModelVersion]
    options: Options

    def run(self, objects: list[Views]) -> list[Fused | DemurError]:
        """Return an answer or an error for each object."""
        return [self._fuse(views) for views in objects]

    def _fuse(self, views: Views) -> Fused | DemurError:
        predictors = [version.predictor for version in self.versions]
        result = fuse_decoded(predictors, views.pixels_by_model, views.arrival, self.options)
        if not isinstance(result, DemurError):
            self._record(result, views.count)
        return result

    def _record(self, answer: Fused, view_count: int) -> None:
        self.versions[0].metrics.record_batch([answer], view_count)
        # The drift alert expects single images. The answer's own familiarity is a median, whose
        # distribution is not uniform.
        for version in self.versions:
            name = version.predictor.name
            own_views = [view for view in answer["views"] if view["model"] == name]
            version.metrics.record_familiarity([view["familiarity"] for view in own_views])


Work = Predicting | Sifting | Fusing
