"""One model in service: decode an upload, queue it, and account for the time."""

import asyncio
from concurrent.futures import Executor
from time import perf_counter
from typing import NamedTuple

import numpy as np

from demur.errors import DemurError, UnavailableError
from demur.images.decoding import open_image
from demur.images.preprocessing import Pixels
from demur.predictor import Predictor
from demur.schema import Options, Prediction, milliseconds
from demur.server.batching import Batcher
from demur.server.metrics import Metrics, ModelMetrics

MAX_QUEUED_BATCHES = 128
# Up to these sizes, decoding is quicker than handing it to a thread.
_INLINE_BYTES, _INLINE_PIXELS = 8192, 128 * 128


class _Job(NamedTuple):
    pixels: Pixels
    received: float
    decoded: float


class Pipeline:
    def __init__(self, predictor: Predictor, decoders: Executor, metrics: Metrics) -> None:
        self.predictor = predictor
        self._decoders = decoders
        self._metrics = ModelMetrics(metrics, predictor.name)
        self._batcher = Batcher(self._run, predictor.batch_size, self._metrics.queue_depth.set)

    def warm_up(self) -> None:
        """The first run at a size allocates memory and picks kernels; no client should wait."""
        blank = np.zeros(self.predictor.manifest.input.shape, np.uint8)
        for size in (self.predictor.batch_size, 1):
            self.predictor.predict_pixels([blank] * size, Options())

    async def predict(self, upload: bytes, options: Options) -> Prediction | DemurError:
        if self._batcher.depth >= MAX_QUEUED_BATCHES * self.predictor.batch_size:
            return UnavailableError("The queue is full: try again shortly.", "overloaded")
        received = perf_counter()
        try:
            pixels = await self._decode(upload)
        except DemurError as error:
            return error
        return await self._batcher.submit(options, _Job(pixels, received, perf_counter()))

    async def predict_all(
        self, uploads: list[bytes], options: Options
    ) -> list[Prediction | DemurError]:
        """A batch at a time, so that one long request neither fills the queue nor jumps it."""
        size, results = self.predictor.batch_size, []
        for start in range(0, len(uploads), size):
            part = uploads[start : start + size]
            results += await asyncio.gather(*(self.predict(upload, options) for upload in part))
        return results

    async def _decode(self, upload: bytes) -> Pixels:
        pixels = self.predictor.manifest.input.pixels
        if len(upload) <= _INLINE_BYTES:
            image = open_image(upload)
            if image.width * image.height <= _INLINE_PIXELS:
                return pixels(image)
        return await asyncio.get_running_loop().run_in_executor(self._decoders, pixels, upload)

    def _run(self, options: Options, jobs: list[_Job]) -> list[Prediction | DemurError]:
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
