"""One version of a model, ready to serve."""

from collections.abc import Sequence

from demur.predictor import Predictor
from demur.schema import Answer, Options
from demur.server.inference import footprints
from demur.server.metrics import Metrics, ModelMetrics


class ModelVersion:
    """A loaded bundle and its metrics. A request keeps the version that it began with."""

    def __init__(self, predictor: Predictor, metrics: Metrics) -> None:
        self.predictor = predictor
        self.metrics = ModelMetrics(metrics, predictor)
        self._usual_answer_bytes = footprints.answer_bytes(predictor.task, Options())

    def answer_bytes(self, options: Options) -> int:
        """Return the most memory that one answer takes."""
        if options.model_fields_set:
            return footprints.answer_bytes(self.predictor.task, options)
        return self._usual_answer_bytes

    def record(self, answers: Sequence[Answer], image_count: int) -> None:
        """Count the answers, if there are any, for images that were run together."""
        if answers:
            self.metrics.record_batch(answers, image_count)
            self.metrics.record_familiarity([answer["familiarity"] for answer in answers])
