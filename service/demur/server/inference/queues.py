"""The queues in which one model's decoded images wait for its networks."""

from contextlib import AbstractAsyncContextManager, nullcontext
from time import perf_counter
from typing import Any

import numpy as np

from demur.errors import DeviceError
from demur.predictor import Decoded, Predictor, Result, filled_in
from demur.schema import Options
from demur.server.inference.admission import AdmissionQueue
from demur.server.inference.batching import Batcher
from demur.server.inference.footprints import sampling_bytes
from demur.server.inference.jobs import Fusing, Predicting, Sifting, Work
from demur.server.inference.resources import Resources

_UNCHARGED_SAMPLING_BYTES = 8 * 2**20


class ModelQueues:
    """A model's three queues, each with its own thread. They outlive the model's versions.

    Attributes:
        usual: For requests that take no more work than the default does.
        costly: For costly options and fusion, which therefore cannot starve the default.
        second_stage: For a cascade's large network, so that no quick answer waits for it.
    """

    def __init__(self, model: str, resources: Resources) -> None:
        self._model = model
        self._resources = resources
        self._depth_gauge = resources.metrics.queue_depth.labels(model)
        self.usual = self._create_queue()
        self.costly = self._create_queue()
        self.second_stage = self._create_queue()
        self._report_depth()

    def size_for(self, predictor: Predictor) -> None:
        """Take a new version's batch sizes, and its speed on one image."""
        blank = np.zeros(predictor.manifest.input.shape, np.uint8)
        started = perf_counter()
        predictor.predict_decoded([Decoded(blank)], Options())
        images_per_second = 1 / (perf_counter() - started)

        for queue in (self.usual, self.second_stage):
            queue.batcher.resize(predictor.task.batch_size)
            queue.batcher.jobs_per_second = images_per_second
        self.costly.batcher.resize(predictor.task.costly_batch_size)

    def with_room(self, predictor: Predictor, options: Options) -> AdmissionQueue:
        """Return the queue for these options.

        Raises:
            DemurError: The options are wrong, or the queue is full.
        """
        predictor.check(options)
        queue = self.costly if predictor.task.is_costly(options) else self.usual
        queue.check_room()
        return queue

    async def run_cascade(
        self, queue: AdmissionQueue, work: Predicting, images: list[Decoded], patient: bool
    ) -> list[Result]:
        """Answer with the small network where it is sure, and elsewhere with the large one.

        Args:
            queue: Where the images hold their places.
            work: The version and the options.
            images: One batch.
            patient: Whether the request has other answers, which a refusal would lose.

        Raises:
            OverloadedError: The second stage is full, and the request is not patient.
        """
        quick = await queue.batcher.submit(Sifting(work.version, work.options), images)
        passed_on = [image for image, answer in zip(images, quick, strict=True) if answer is None]
        if not passed_on:
            return filled_in(quick, [])

        if patient:
            slow = await self._run_second_stage(work, passed_on)
        else:
            self.second_stage.check_room()
            # Or a full second stage would keep out the images that never need it.
            with queue.making_way():
                slow = await self._run_second_stage(work, passed_on)
        return filled_in(quick, slow)

    async def _run_second_stage(self, work: Predicting, images: list[Decoded]) -> list[Result]:
        with self.second_stage.admitting(len(images)):
            return await self.second_stage.batcher.submit(work, images)

    def _create_queue(self) -> AdmissionQueue:
        batcher = Batcher(self._run, 1, self._report_depth, self._reserve_memory)
        return AdmissionQueue(batcher, self._resources.settings.queue_seconds)

    def _run(self, work: Work, jobs: list[Any]) -> list[Any]:
        self._resources.refusal_brake.note_batch(self._model)
        health = self._resources.device_health
        try:
            results = work.run(jobs)
        except DeviceError as error:
            health.record_failure(error)
            raise
        health.record_success()
        return results

    def _reserve_memory(self, work: Work) -> AbstractAsyncContextManager[None]:
        if isinstance(work, Fusing):
            return nullcontext()
        memory = sampling_bytes(work.version.predictor.task, work.options)
        if memory <= _UNCHARGED_SAMPLING_BYTES:
            return nullcontext()
        return self._resources.working_memory.holding(memory, self._model)

    def _report_depth(self) -> None:
        queues = (self.usual, self.costly, self.second_stage)
        self._depth_gauge.set(sum(queue.batcher.depth for queue in queues))
