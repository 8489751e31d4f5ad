"""One model in service: admit a request, decode and queue its uploads, and time them."""

import asyncio
from time import perf_counter
from typing import NamedTuple

import numpy as np

from demur.errors import DemurError, OverloadedError
from demur.images.preprocessing import Pixels
from demur.predictor import Predictor
from demur.schema import Options, Prediction, milliseconds
from demur.server.batching import Batcher
from demur.server.decoders import Decoders
from demur.server.metrics import Metrics, ModelMetrics

_FEWEST_QUEUED_BATCHES, _MOST_QUEUED_BATCHES = 2, 128

Result = Prediction | DemurError


class _Job(NamedTuple):
    pixels: Pixels
    received: float
    decoded: float


class _Lane:
    """A queue and a thread, with room for about `seconds` of work."""

    def __init__(self, batcher: Batcher[Options, _Job, Result], seconds: float) -> None:
        self.batcher = batcher
        self.admitted = 0
        self._seconds = seconds

    def check_room(self) -> None:
        size = self.batcher.max_size
        if self.admitted >= _FEWEST_QUEUED_BATCHES * size and self.admitted >= min(
            _MOST_QUEUED_BATCHES * size, self._seconds * self.batcher.jobs_a_second
        ):
            raise OverloadedError


class Pipeline:
    def __init__(
        self, predictor: Predictor, decoders: Decoders, metrics: Metrics, queue_seconds: float
    ) -> None:
        self.predictor = predictor
        self._decoders = decoders
        self._metrics = ModelMetrics(metrics, predictor.name)
        # Costly options have a lane of their own, so that they cannot starve the default.
        self._usual, self._costly = (
            _Lane(Batcher(self._run, predictor.batch_size, self._report_depth), queue_seconds)
            for _ in range(2)
        )

    def warm_up(self) -> None:
        """The first run at a size allocates memory and picks kernels; no client should wait."""
        blank = np.zeros(self.predictor.manifest.input.shape, np.uint8)
        for size in (self.predictor.batch_size, 1):
            start = perf_counter()
            self.predictor.predict_pixels([blank] * size, Options())
            self._usual.batcher.jobs_a_second = size / (perf_counter() - start)

    def check_room(self, options: Options) -> None:
        self._lane(options).check_room()

    async def predict(self, uploads: list[bytes], options: Options) -> list[Result]:
        """A batch at a time, so that one long request neither fills the queue nor jumps it."""
        lane = self._lane(options)
        lane.check_room()
        lane.admitted += (size := min(len(uploads), lane.batcher.max_size))
        try:
            if len(uploads) == 1:
                return [await self._answer(lane, uploads[0], options, patient=False)]
            results = []
            for start in range(0, len(uploads), size):
                part = uploads[start : start + size]
                results += await asyncio.gather(
                    *(self._answer(lane, upload, options, patient=True) for upload in part)
                )
            return results
        finally:
            lane.admitted -= size

    def _lane(self, options: Options) -> _Lane:
        return self._costly if self.predictor.is_costly(options) else self._usual

    async def _answer(self, lane: _Lane, upload: bytes, options: Options, patient: bool) -> Result:
        received = perf_counter()
        try:
            pixels = await self._decoders.decode(upload, self.predictor.manifest.input, patient)
        except OverloadedError:
            raise
        except DemurError as error:
            return error.detached()
        return await lane.batcher.submit(options, _Job(pixels, received, perf_counter()))

    def _report_depth(self) -> None:
        self._metrics.queue_depth.set(self._usual.batcher.depth + self._costly.batcher.depth)

    def _run(self, options: Options, jobs: list[_Job]) -> list[Result]:
        started = perf_counter()
        results = self.predictor.predict_pixels([job.pixels for job in jobs], options)
        finished, predictions = perf_counter(), []
        for job, result in zip(jobs, results, strict=True):
            if not isinstance(result, DemurError):
                latency = result["latency_ms"]
                latency["decode"] = milliseconds(job.decoded - job.received)
                latency["queue"] = milliseconds(started - job.decoded)
                latency["total"] = milliseconds(finished - job.received)
                predictions.append(result)
        self._metrics.record(predictions)
        return results
