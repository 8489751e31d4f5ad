"""One model in service: admit a request, decode and queue its uploads, and time them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

import numpy as np

from demur.errors import DemurError, OverloadedError, TooLargeError, UnprocessableError
from demur.images.preprocessing import Pixels, stacked, wrong_frame_count
from demur.offers import check_options
from demur.predictor import Predictor
from demur.schema import Answer, Options, milliseconds
from demur.server.batching import Batcher
from demur.server.decoders import Decoders
from demur.server.metrics import Metrics, ModelMetrics

_FEWEST_QUEUED_BATCHES, _MOST_QUEUED_BATCHES = 2, 128
_FEWEST_QUEUED_IMAGES = 16
_MAX_VALUES = 2**20
"""Of a regression model's outputs in one batch request."""

Result = Answer | DemurError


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
        self._least_room = max(_FEWEST_QUEUED_IMAGES, _FEWEST_QUEUED_BATCHES * batcher.max_size)

    def check_room(self) -> None:
        size = self.batcher.max_size
        if self.admitted >= self._least_room and self.admitted >= min(
            _MOST_QUEUED_BATCHES * size, self._seconds * self.batcher.jobs_a_second
        ):
            raise OverloadedError

    @contextmanager
    def making_way(self) -> Iterator[None]:
        """An image that waits for something else must not keep others out."""
        self.admitted -= 1
        try:
            yield
        finally:
            self.admitted += 1


class Pipeline:
    def __init__(
        self, predictor: Predictor, decoders: Decoders, metrics: Metrics, queue_seconds: float
    ) -> None:
        self.predictor = predictor
        self._decoders = decoders
        self._metrics = ModelMetrics(metrics, predictor.name)
        # Costly options have a lane of their own, so that they cannot starve the default.
        self._usual, self._costly = (
            _Lane(Batcher(self._run, size, self._report_depth), queue_seconds)
            for size in (predictor.batch_size, predictor.costly_batch_size)
        )

    def warm_up(self) -> None:
        self.predictor.warm_up()
        start, blank = perf_counter(), np.zeros(self.predictor.manifest.input.shape, np.uint8)
        self.predictor.predict_pixels([blank], Options())
        self._usual.batcher.jobs_a_second = 1 / (perf_counter() - start)

    def check(self, options: Options) -> None:
        """What can be refused before the body is read."""
        check_options(options, self.predictor.manifest)
        self._lane(options).check_room()

    async def predict(self, uploads: list[bytes], options: Options, single: bool) -> list[Result]:
        """A batch at a time, so that one long request neither fills the queue nor jumps it."""
        lane, inputs = self._lane(options), self._inputs(uploads, single)
        lane.check_room()
        lane.admitted += (size := min(len(inputs), lane.batcher.max_size))
        try:
            if len(inputs) == 1:
                return [await self._answer(lane, inputs[0], options, patient=False)]
            results = []
            for start in range(0, len(inputs), size):
                part = inputs[start : start + size]
                results += await asyncio.gather(
                    *(self._answer(lane, frames, options, patient=True) for frames in part)
                )
            return results
        finally:
            lane.admitted -= size

    def _inputs(self, uploads: list[bytes], single: bool) -> list[list[bytes]]:
        """The files for each answer."""
        manifest, count = self.predictor.manifest, len(uploads)
        frames = manifest.input.frames
        if single and frames == 1 and count > 1:
            raise UnprocessableError(
                f"This route takes one file, not {count}: use …/predict/batch.", "several_files"
            )
        if count % frames or (single and count != frames):
            raise wrong_frame_count(frames, count)
        if manifest.regression and count // frames > (
            most := max(1, _MAX_VALUES // manifest.output_size)
        ):
            raise TooLargeError(
                f"This model's outputs are large, so a request may ask for {most:,}: split it.",
                "too_many_files",
            )
        return [uploads[start : start + frames] for start in range(0, count, frames)]

    def _lane(self, options: Options) -> _Lane:
        return self._costly if self.predictor.is_costly(options) else self._usual

    async def _answer(
        self, lane: _Lane, uploads: list[bytes], options: Options, patient: bool
    ) -> Result:
        received, frames, preprocessing = perf_counter(), [], self.predictor.manifest.input
        try:
            for upload in uploads:
                frame = await self._decoders.small(upload, preprocessing)
                if isinstance(frame, int):
                    with lane.making_way():
                        frame = await self._decoders.large(upload, preprocessing, frame, patient)
                frames.append(frame)
        except OverloadedError:
            raise
        except DemurError as error:
            return error.detached()
        return await lane.batcher.submit(options, _Job(stacked(frames), received, perf_counter()))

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
