"""One model in service: admit a request, decode its uploads, and queue them for the network."""

import asyncio
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

import numpy as np

from demur.errors import DemurError, OverloadedError, TooLargeError, UnprocessableError
from demur.images.preprocessing import frame_count_error, stack_frames
from demur.images.sources import Pixels
from demur.offers import check_options
from demur.predictor import Predictor
from demur.review.sampling import ReviewSampler
from demur.schema import Answer, Options, milliseconds
from demur.server.inference.admission import AdmissionQueue
from demur.server.inference.batching import Batcher
from demur.server.inference.decoders import INLINE_BYTES, Decoders, LargeImage
from demur.server.metrics import Metrics, ModelMetrics

_MAX_VALUES = 2**20
"""Of a regression model's outputs in one batch request."""

Result = Answer | DemurError


@dataclass(frozen=True, eq=False)
class ModelVersion:
    """A loaded bundle and its metrics. A request keeps the version that it began with."""

    predictor: Predictor
    metrics: ModelMetrics


class _Prediction(NamedTuple):
    """A kind of job: images that have the same version and options can share a batch."""

    version: ModelVersion
    options: Options


class _Job(NamedTuple):
    pixels: Pixels
    received: float
    decoded: float


class ServedModel:
    """A model's present version, and the queues that outlive each version.

    Args:
        version: The first version to serve.
        decoders: The worker's decoding threads.
        metrics: The worker's metrics.
        queue_seconds: How much work may wait in each queue.
        review: What keeps images for review, if any are kept.
    """

    def __init__(
        self,
        version: ModelVersion,
        decoders: Decoders,
        metrics: Metrics,
        queue_seconds: float,
        review: ReviewSampler | None,
    ) -> None:
        self._decoders = decoders
        self._review = review
        self._queue_depth = metrics.queue_depth.labels(version.predictor.name)
        # Costly work has a queue of its own, so that it cannot starve the default.
        self._usual = AdmissionQueue(Batcher(_run, 1, self._report_depth), queue_seconds)
        self._costly = AdmissionQueue(Batcher(_run, 1, self._report_depth), queue_seconds)
        self.switch_to(version)
        self._report_depth()

    @property
    def predictor(self) -> Predictor:
        """The predictor of the version in service."""
        return self.version.predictor

    def switch_to(self, version: ModelVersion) -> None:
        """Serve new requests with this version, and size the queues for it."""
        predictor = version.predictor
        blank = np.zeros(predictor.manifest.input.shape, np.uint8)
        started = perf_counter()
        predictor.predict_pixels([blank], Options())
        self._usual.batcher.jobs_per_second = 1 / (perf_counter() - started)
        self._usual.batcher.max_size = predictor.batch_size
        self._costly.batcher.max_size = predictor.costly_batch_size
        self.version = version

    def check(self, options: Options) -> None:
        """Refuse what can be refused before the body is read: wrong options, or a full queue."""
        self._queue_with_room(self.version.predictor, options)

    async def predict(
        self, uploads: list[bytes], options: Options, single: bool, request_id: str
    ) -> list[Result]:
        """Return an answer or an error for each image, or for each pair of frames.

        Args:
            uploads: Image files or data URLs.
            options: The request's options.
            single: Whether the request must be for exactly one answer.
            request_id: What the review folder records for these images.

        Raises:
            DemurError: The options or the number of uploads are wrong, or there is no room.
        """
        version = self.version
        inputs = _group_frames(uploads, version.predictor, single)
        queue = self._queue_with_room(version.predictor, options)
        kind = _Prediction(version, options)

        # A batch goes at a time, so that one long request neither fills the queue nor jumps it.
        size = min(len(inputs), queue.batcher.max_size)
        patient = len(inputs) > 1
        results: list[Result] = []
        queue.admitted += size
        try:
            for start in range(0, len(inputs), size):
                batch = inputs[start : start + size]
                results += await self._predict_batch(queue, kind, batch, patient)
        finally:
            queue.admitted -= size

        if self._review:
            for frames, result in zip(inputs, results, strict=True):
                if not isinstance(result, DemurError):
                    self._review.offer(frames, result, options, request_id)
        return results

    def _queue_with_room(self, predictor: Predictor, options: Options) -> AdmissionQueue:
        check_options(options, predictor.manifest)
        queue = self._costly if predictor.is_costly(options) else self._usual
        queue.check_room()
        return queue

    async def _predict_batch(
        self, queue: AdmissionQueue, kind: _Prediction, inputs: list[list[bytes]], patient: bool
    ) -> list[Result]:
        predictor = kind.version.predictor
        decodings = (self._decode(queue, predictor, frames, patient) for frames in inputs)
        # A task for each would cost as much as decoding a tiny image does.
        if len(inputs) == 1 or all(len(frames[0]) <= INLINE_BYTES for frames in inputs):
            images = [await decoding for decoding in decodings]
        else:
            images = await asyncio.gather(*decodings)

        readable = [image for image in images if not isinstance(image, DemurError)]
        results = await queue.batcher.submit(kind, readable) if readable else []
        if len(readable) == len(images):
            return results
        remaining = iter(results)
        return [image if isinstance(image, DemurError) else next(remaining) for image in images]

    async def _decode(
        self, queue: AdmissionQueue, predictor: Predictor, uploads: list[bytes], patient: bool
    ) -> _Job | DemurError:
        """Decode one input's frames. A bad image is returned as an error, to fail alone."""
        started = perf_counter()
        preprocessing = predictor.manifest.input
        frames = []
        try:
            for upload in uploads:
                frame = await self._decoders.decode_if_small(upload, preprocessing)
                if isinstance(frame, LargeImage):
                    with queue.making_way():
                        frame = await self._decoders.decode_large(
                            upload, preprocessing, frame.memory, patient
                        )
                frames.append(frame)
        except OverloadedError:
            raise
        except DemurError as error:
            return error.detached()
        return _Job(stack_frames(frames), started, perf_counter())

    def _report_depth(self) -> None:
        self._queue_depth.set(self._usual.batcher.depth + self._costly.batcher.depth)


def _group_frames(uploads: list[bytes], predictor: Predictor, single: bool) -> list[list[bytes]]:
    """Return the uploads for each answer."""
    manifest = predictor.manifest
    frames = manifest.input.frames
    count = len(uploads)
    if single and frames == 1 and count > 1:
        raise UnprocessableError(
            f"This route takes one file, not {count}: use …/predict/batch.", "several_files"
        )
    if count % frames != 0 or (single and count != frames):
        raise frame_count_error(frames, count)
    most = max(1, _MAX_VALUES // manifest.output_size) if manifest.regression else None
    if most is not None and count // frames > most:
        raise TooLargeError(
            f"This model's outputs are large, so a request may ask for {most:,}: split it.",
            "too_many_files",
        )
    return [uploads[start : start + frames] for start in range(0, count, frames)]


def _run(kind: _Prediction, jobs: list[_Job]) -> list[Result]:
    started = perf_counter()
    results = kind.version.predictor.predict_pixels([job.pixels for job in jobs], kind.options)
    finished = perf_counter()
    answers = []
    for job, result in zip(jobs, results, strict=True):
        if not isinstance(result, DemurError):
            latency = result["latency_ms"]
            latency["decode"] = milliseconds(job.decoded - job.received)
            latency["queue"] = milliseconds(started - job.decoded)
            latency["total"] = milliseconds(finished - job.received)
            answers.append(result)
    kind.version.metrics.record_batch(answers)
    return results
