"""One model in service: admit a request, decode its uploads, and queue them for the network."""

import asyncio
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from demur.errors import DemurError, OverloadedError, TooLargeError, UnprocessableError
from demur.images.preprocessing import frame_count_error, stack_frames
from demur.images.sources import Pixels
from demur.predictor import Arrival, Decoded, Predictor, Result, check_fusion, filled_in
from demur.review.sampling import ReviewSampler
from demur.schema import Fused, Options
from demur.server.inference.admission import AdmissionQueue
from demur.server.inference.batching import Batcher
from demur.server.inference.decoders import INLINE_BYTES, Decoders, LargeImage
from demur.server.inference.jobs import Fusing, ModelVersion, Predicting, Sifting
from demur.server.metrics import Metrics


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
        # Costly options and fusion have a queue of their own, so they cannot starve the default.
        self._usual = AdmissionQueue(Batcher(_run, 1, self._report_depth), queue_seconds)
        self._costly = AdmissionQueue(Batcher(_run, 1, self._report_depth), queue_seconds)
        # So has a cascade's large network, so that no quick answer waits for it.
        self._second_stage = AdmissionQueue(Batcher(_run, 1, self._report_depth), queue_seconds)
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
        predictor.predict_decoded([Decoded(blank)], Options())
        self._usual.batcher.jobs_per_second = 1 / (perf_counter() - started)
        self._second_stage.batcher.jobs_per_second = self._usual.batcher.jobs_per_second
        self._second_stage.batcher.max_size = predictor.task.batch_size
        self._usual.batcher.max_size = predictor.task.batch_size
        self._costly.batcher.max_size = predictor.task.costly_batch_size
        self.version = version

    def check(self, options: Options) -> None:
        """Refuse what can be refused before the body is read: wrong options, or a full queue."""
        self._queue_with_room(self.version.predictor, options)

    def check_fusion(self, others: Sequence["ServedModel"], options: Options) -> None:
        """Refuse what can be refused of a fusion before its views are read."""
        check_fusion([model.predictor for model in (self, *others)], 1, options)
        self._costly.check_room()

    async def predict(
        self,
        uploads: list[bytes],
        options: Options,
        single: bool,
        request_id: str,
        version: ModelVersion | None = None,
    ) -> list[Result]:
        """Return an answer or an error for each image, or for each pair of frames.

        Args:
            uploads: Image files or data URLs.
            options: The request's options.
            single: Whether the request must be for exactly one answer.
            request_id: What the review folder records for these images.
            version: The version that the request began with. The default is the one in service.

        Raises:
            DemurError: The options or the number of uploads are wrong, or there is no room.
        """
        version = version or self.version
        inputs = _group_frames(uploads, version.predictor, single)
        queue = self._queue_with_room(version.predictor, options)
        kind = Predicting(version, options)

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

    async def fuse(
        self,
        others: Sequence["ServedModel"],
        uploads: list[bytes],
        options: Options,
        request_id: str,
    ) -> Fused:
        """Return one answer for several views. The work waits in this model's queue.

        Args:
            others: Further models, which see every view too.
            uploads: An image file or a data URL for each view.
            options: The request's options.
            request_id: What the review folder records for these images.

        Raises:
            DemurError: A view is not usable, these cannot be fused, or there is no room.
        """
        versions = [model.version for model in (self, *others)]
        predictors = [version.predictor for version in versions]
        check_fusion(predictors, len(uploads), options)
        queue = self._costly
        queue.check_room()

        results: list[Fused | DemurError]
        queue.admitted += len(uploads)
        try:
            started = perf_counter()
            views = await self._decode_views(queue, predictors, uploads)
            decoded = perf_counter()
            kind = Fusing(versions, options, Arrival(decoded - started, decoded))
            results = await queue.batcher.submit(kind, views)
        finally:
            queue.admitted -= len(uploads)

        result = results[0]
        if isinstance(result, DemurError):
            raise result
        if self._review:
            self._review.offer_fused(uploads, result, options, request_id)
        return result

    def _queue_with_room(self, predictor: Predictor, options: Options) -> AdmissionQueue:
        predictor.check(options)
        queue = self._costly if predictor.task.is_costly(options) else self._usual
        queue.check_room()
        return queue

    async def _predict_batch(
        self, queue: AdmissionQueue, kind: Predicting, inputs: list[list[bytes]], patient: bool
    ) -> list[Result]:
        images = await self._decode_all(queue, kind.version.predictor, inputs, patient)
        readable = [image for image in images if not isinstance(image, DemurError)]
        results = await self._answer(queue, kind, readable, patient) if readable else []
        if len(readable) == len(images):
            return results
        remaining = iter(results)
        return [image if isinstance(image, DemurError) else next(remaining) for image in images]

    async def _answer(
        self, queue: AdmissionQueue, kind: Predicting, images: list[Decoded], patient: bool
    ) -> list[Result]:
        if kind.version.predictor.task.first_stage(kind.options) is None:
            return await queue.batcher.submit(kind, images)
        quick = await queue.batcher.submit(Sifting(kind.version, kind.options), images)
        passed_on = [image for image, answer in zip(images, quick, strict=True) if answer is None]
        if not passed_on:
            return filled_in(quick, [])

        second = self._second_stage
        if not patient:  # A batch that has begun would lose the answers that it has.
            second.check_room()
        second.admitted += len(passed_on)
        try:
            # Or a full second stage would keep out the images that never need it.
            with queue.making_way(0 if patient else 1):
                return filled_in(quick, await second.batcher.submit(kind, passed_on))
        finally:
            second.admitted -= len(passed_on)

    async def _decode_views(
        self, queue: AdmissionQueue, predictors: list[Predictor], uploads: list[bytes]
    ) -> list[list[Pixels]]:
        """Return each view's pixels for each model, or raise the first bad view's error."""
        inputs = [[upload] for upload in uploads]
        views: list[list[Pixels]] = [[] for _ in uploads]
        for predictor in predictors:
            images = await self._decode_all(queue, predictor, inputs, patient=len(inputs) > 1)
            for view, image in zip(views, images, strict=True):
                if isinstance(image, DemurError):
                    raise image
                view.append(image.pixels)
        return views

    async def _decode_all(
        self, queue: AdmissionQueue, predictor: Predictor, inputs: list[list[bytes]], patient: bool
    ) -> list[Decoded | DemurError]:
        decodings = (self._decode(queue, predictor, frames, patient) for frames in inputs)
        # A task for each would cost as much as decoding a tiny image does.
        if len(inputs) == 1 or all(len(frames[0]) <= INLINE_BYTES for frames in inputs):
            return [await decoding for decoding in decodings]
        return await asyncio.gather(*decodings)

    async def _decode(
        self, queue: AdmissionQueue, predictor: Predictor, uploads: list[bytes], patient: bool
    ) -> Decoded | DemurError:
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
        decoded = perf_counter()
        return Decoded(stack_frames(frames), Arrival(decoded - started, decoded))

    def _report_depth(self) -> None:
        queues = (self._usual, self._costly, self._second_stage)
        self._queue_depth.set(sum(queue.batcher.depth for queue in queues))


def _group_frames(uploads: list[bytes], predictor: Predictor, single: bool) -> list[list[bytes]]:
    """Return the uploads for each answer."""
    frames = predictor.manifest.input.frames
    count = len(uploads)
    if single and frames == 1 and count > 1:
        raise UnprocessableError(
            f"This route takes one file, not {count}: use …/predict/batch.", "several_files"
        )
    if count % frames != 0 or (single and count != frames):
        raise frame_count_error(frames, count)
    limit = predictor.task.max_answers
    if limit is not None and count // frames > limit:
        raise TooLargeError(
            f"This model's outputs are large, so a request may ask for {limit:,}: split it.",
            "too_many_files",
        )
    return [uploads[start : start + frames] for start in range(0, count, frames)]


def _run(kind: Predicting | Sifting | Fusing, jobs: list[Any]) -> list[Any]:
    return kind.run(jobs)
