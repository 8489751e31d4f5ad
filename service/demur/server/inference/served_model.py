"""One model in service: admit a request, decode and queue its uploads, and time them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np

from demur.bundle.manifest import Manifest
from demur.errors import DemurError, OverloadedError, TooLargeError, UnprocessableError
from demur.images.preprocessing import Pixels, stacked, wrong_frame_count
from demur.offers import check_options
from demur.predictor import Predictor
from demur.schema import Answer, Options, milliseconds
from demur.server.inference.batching import Batcher
from demur.server.inference.decoders import INLINE_BYTES, Decoders
from demur.server.metrics import Metrics, ModelMetrics
from demur.server.review_sampling import Review

_FEWEST_QUEUED_BATCHES, _MOST_QUEUED_BATCHES = 2, 128
_FEWEST_QUEUED_IMAGES = 16
_MAX_VALUES = 2**20
"""Of a regression model's outputs in one batch request."""

Result = Answer | DemurError


class Version(NamedTuple):
    predictor: Predictor
    metrics: ModelMetrics

    @classmethod
    def warmed(cls, predictor: Predictor, metrics: Metrics) -> Self:
        predictor.warm_up()
        return cls(predictor, ModelMetrics(metrics, predictor))


class _Request(NamedTuple):
    """Those that are equal can share a batch. Each keeps the version that it began with."""

    version: Version
    options: Options


class _Job(NamedTuple):
    pixels: Pixels
    received: float
    decoded: float


class AdmissionQueue:
    """A queue and a thread, with room for about `seconds` of work."""

    def __init__(self, batcher: Batcher[Any, Any, Any], seconds: float) -> None:
        self.batcher = batcher
        self.admitted = 0
        self._seconds = seconds

    def check_room(self) -> None:
        size = self.batcher.max_size
        timely = min(_MOST_QUEUED_BATCHES * size, self._seconds * self.batcher.jobs_a_second)
        if self.admitted >= max(_FEWEST_QUEUED_IMAGES, _FEWEST_QUEUED_BATCHES * size, timely):
            raise OverloadedError

    @contextmanager
    def making_way(self) -> Iterator[None]:
        """An image that waits for something else must not keep others out."""
        self.admitted -= 1
        try:
            yield
        finally:
            self.admitted += 1


class ServedModel:
    def __init__(
        self,
        version: Version,
        decoders: Decoders,
        metrics: Metrics,
        queue_seconds: float,
        review: Review | None,
    ) -> None:
        self._decoders, self._review = decoders, review
        self._queue_depth = metrics.queue_depth.labels(version.predictor.name)
        # Costly options have a lane of their own, so that they cannot starve the default.
        self._usual, self._costly = (
            AdmissionQueue(Batcher(_run, 1, self._report_depth), queue_seconds) for _ in range(2)
        )
        self.take_up(version)
        self._report_depth()

    def take_up(self, version: Version) -> None:
        predictor, start = version.predictor, perf_counter()
        predictor.predict_pixels([np.zeros(predictor.manifest.input.shape, np.uint8)], Options())
        self._usual.batcher.jobs_a_second = 1 / (perf_counter() - start)
        self._usual.batcher.max_size = predictor.batch_size
        self._costly.batcher.max_size = predictor.costly_batch_size
        self.version = version

    def check(self, options: Options) -> None:
        """What can be refused before the body is read."""
        self._lane_with_room(_Request(self.version, options))

    async def predict(
        self, uploads: list[bytes], options: Options, single: bool, request_id: str
    ) -> list[Result]:
        """A batch at a time, so that one long request neither fills the queue nor jumps it."""
        request = _Request(self.version, options)
        inputs = _inputs(uploads, request.version.predictor.manifest, single)
        lane = self._lane_with_room(request)
        lane.admitted += (size := min(len(inputs), lane.batcher.max_size))
        results: list[Result] = []
        try:
            for start in range(0, len(inputs), size):
                part = inputs[start : start + size]
                results += await self._answers(lane, request, part, patient=len(inputs) > 1)
        finally:
            lane.admitted -= size
        if self._review:
            for files, result in zip(inputs, results, strict=True):
                if not isinstance(result, DemurError):
                    self._review.offer(files, result, options, request_id)
        return results

    def _lane_with_room(self, request: _Request) -> AdmissionQueue:
        predictor = request.version.predictor
        check_options(request.options, predictor.manifest)
        lane = self._costly if predictor.is_costly(request.options) else self._usual
        lane.check_room()
        return lane

    async def _answers(
        self, lane: AdmissionQueue, request: _Request, inputs: list[list[bytes]], patient: bool
    ) -> list[Result]:
        decodings = (self._job(lane, request, uploads, patient) for uploads in inputs)
        # A task for each would cost as much as decoding a tiny image does.
        if len(inputs) == 1 or all(len(uploads[0]) <= INLINE_BYTES for uploads in inputs):
            jobs = [await decoding for decoding in decodings]
        else:
            jobs = await asyncio.gather(*decodings)
        readable = [job for job in jobs if isinstance(job, _Job)]
        answers = iter(await lane.batcher.submit(request, readable) if readable else ())
        return [next(answers) if isinstance(job, _Job) else job for job in jobs]

    async def _job(
        self, lane: AdmissionQueue, request: _Request, uploads: list[bytes], patient: bool
    ) -> _Job | DemurError:
        received, frames = perf_counter(), []
        preprocessing = request.version.predictor.manifest.input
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
        return _Job(stacked(frames), received, perf_counter())

    def _report_depth(self) -> None:
        self._queue_depth.set(self._usual.batcher.depth + self._costly.batcher.depth)


def _inputs(uploads: list[bytes], manifest: Manifest, single: bool) -> list[list[bytes]]:
    """The files for each answer."""
    frames, count = manifest.input.frames, len(uploads)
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


def _run(request: _Request, jobs: list[_Job]) -> list[Result]:
    (predictor, metrics), started = request.version, perf_counter()
    results = predictor.predict_pixels([job.pixels for job in jobs], request.options)
    finished, answers = perf_counter(), []
    for job, result in zip(jobs, results, strict=True):
        if not isinstance(result, DemurError):
            latency = result["latency_ms"]
            latency["decode"] = milliseconds(job.decoded - job.received)
            latency["queue"] = milliseconds(started - job.decoded)
            latency["total"] = milliseconds(finished - job.received)
            answers.append(result)
    metrics.record(answers)
    return results
