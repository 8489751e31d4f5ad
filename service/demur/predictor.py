"""A bundle and images in, answers out: the one path that every interface takes."""

from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Unpack, cast

import numpy as np
import torch

from demur.bundle.contents import AnyBundle
from demur.bundle.locations import Location
from demur.bundle.store import read_bundle
from demur.errors import DemurError, DeviceError, ModelError
from demur.images.sources import Frames, ImageLike, Pixels, check_several
from demur.images.streaming import decoded_batches
from demur.runtime.engine import choose_engine
from demur.runtime.gpu_failures import raise_if_gpu_failed
from demur.runtime.threads import one_torch_thread
from demur.schema import (
    Answer,
    Fused,
    Latency,
    ModelId,
    OptionKeywords,
    Options,
    Prediction,
    RuntimeName,
    milliseconds,
)
from demur.tasks.classification.fusion import Fusion
from demur.tasks.protocol import Method, not_finite_error
from demur.tasks.registry import TASKS
from demur.uncertainty.decision import decide

Result = Answer | DemurError


class Arrival(NamedTuple):
    """What happened to an input before its batch began. Both are for the latencies."""

    decode_seconds: float = 0.0
    queued_at: float | None = None
    """When it began to wait, by `perf_counter`. In process nothing waits."""


class Decoded(NamedTuple):
    """One answer's preprocessed pixels."""

    pixels: Pixels
    arrival: Arrival = Arrival()


class Predictor:
    """A bundle that is loaded and ready to answer.

    Args:
        bundle: What `read_bundle` returns.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        threads: How many threads the network may use. The default is every usable core.
        runtime: What runs the network.

    Raises:
        DemurError: The device is not available, or the network cannot be loaded.
    """

    def __init__(
        self,
        bundle: AnyBundle,
        device: str = "auto",
        threads: int | None = None,
        runtime: RuntimeName = "onnxruntime",
    ) -> None:
        self.name = bundle.name
        self.manifest = bundle.manifest
        self.identity: ModelId = {"name": bundle.name, "version": bundle.manifest.version}
        engine = choose_engine(device, threads, runtime)
        self.device = engine.device
        try:
            self.task = TASKS[bundle.manifest.task](bundle, engine)
        except RuntimeError as error:
            raise_if_gpu_failed(error)
            raise

    @property
    def hardware(self) -> str:
        """What runs the network and the sampling, in words."""
        return f"features on {self.task.session.provider}, uncertainty on {self.device}"

    def predict(self, image: Frames, **options: Unpack[OptionKeywords]) -> Answer:
        """Answer for one image.

        Args:
            image: A path, a file's bytes, a Pillow image, a uint8 array, or a pair of those.
            options: Those of the HTTP API.

        Raises:
            DemurError: The image cannot be read, or an option cannot be honoured.
        """
        (result,) = self.predict_many([image], **options)
        if isinstance(result, DemurError):
            raise result
        return result

    def predict_many(
        self, images: Iterable[Frames], **options: Unpack[OptionKeywords]
    ) -> Iterator[Result]:
        """Yield a result for each image, in order. An image that fails yields its error.

        Args:
            images: Any number of what `predict` takes.
            options: Those of the HTTP API.

        Raises:
            DemurError: An option cannot be honoured.
        """
        parsed = Options.parse(options)
        self.check(parsed)
        check_several(images)
        for batch in decoded_batches(images, self.manifest.input.pixels, self.task.batch_size):
            readable = [
                Decoded(result, Arrival(seconds))
                for result, seconds in batch
                if not isinstance(result, DemurError)
            ]
            with one_torch_thread():
                answers = iter(self._predict_in_stages(readable, parsed))
            for result, _ in batch:
                yield result if isinstance(result, DemurError) else next(answers)

    def check(self, options: Options) -> None:
        """Raise UnprocessableError unless this bundle can honour every option."""
        if options.model_fields_set:
            self.task.check(options)

    def predict_first_stage(
        self, images: Sequence[Decoded], options: Options
    ) -> list[Answer | None]:
        """Return a cascade's quick answers for one batch, and None for each image to pass on."""
        method = self.task.first_stage(options)
        if method is None:
            return [None] * len(images)
        answers: list[Answer | None] = []
        for result in self._run(method, images, options):
            is_sure = not isinstance(result, DemurError) and result.get("stage") == 1
            answers.append(cast(Answer, result) if is_sure else None)
        return answers

    def predict_decoded(self, images: Sequence[Decoded], options: Options) -> list[Result]:
        """Answer one batch, with options that have been checked. A cascade's large network does."""
        results = self._run(self.task.methods[options.method], images, options)
        if self.task.is_cascade:
            for result in results:
                if not isinstance(result, DemurError):
                    cast(Prediction, result)["stage"] = 2
        return results

    def warm_up(self) -> None:
        """Run every graph once, since a first run allocates memory and picks kernels.

        Raises:
            ModelError: The bundle cannot answer.
        """
        noise = np.random.default_rng(0).integers(0, 256, self.manifest.input.shape, np.uint8)
        image = Decoded(noise)
        results = self.predict_decoded([image] * self.task.batch_size, Options())
        self.predict_first_stage([image], Options())
        for options in [Options(), *self.task.trial_options()]:
            results += self.predict_decoded([image], options)
        for result in results:
            if isinstance(result, DemurError):
                message = f"The bundle {self.name} fails on a trial image. {result}"
                raise ModelError(message) from result

    def _predict_in_stages(self, images: list[Decoded], options: Options) -> list[Result]:
        if not self.task.is_cascade:
            return self.predict_decoded(images, options)
        started = perf_counter()
        quick = self.predict_first_stage(images, options)
        passed_on = [
            Decoded(image.pixels, image.arrival._replace(queued_at=started))
            for image, answer in zip(images, quick, strict=True)
            if answer is None
        ]
        return filled_in(quick, self.predict_decoded(passed_on, options))

    def _run(self, method: Method, images: Sequence[Decoded], options: Options) -> list[Result]:
        if not images:
            return []
        pixels = np.array([image.pixels for image in images])
        arrivals = [image.arrival for image in images]
        try:
            return _answer(method, pixels, arrivals, options, self.identity)
        except ModelError as error:
            if len(images) == 1:
                return [error.detached()]
        # One image may be the cause, and must fail alone.
        return [result for image in images for result in self._run(method, [image], options)]


def filled_in(quick: Sequence[Answer | None], later: Sequence[Result]) -> list[Result]:
    """Return a first stage's answers, with the second's for the images that were passed on."""
    remaining = iter(later)
    return [next(remaining) if answer is None else answer for answer in quick]


def load(
    bundle: Location | None = None, device: str = "auto", runtime: RuntimeName = "onnxruntime"
) -> Predictor:
    """Open a bundle for use in this process.

    Args:
        bundle: Its folder. The default is the built-in `digits`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        runtime: `openvino` runs the network in bfloat16, on a CPU that has it.

    Raises:
        DemurError: The bundle cannot be read, or the device is not available.
    """
    return Predictor(read_bundle(bundle), device, runtime=runtime)


def fuse(
    predictors: Predictor | Sequence[Predictor],
    views: Sequence[ImageLike],
    **options: Unpack[OptionKeywords],
) -> Fused:
    """Give one answer for several views of one object.

    Args:
        predictors: One classifier, or several with the same classes. The first one's threshold
            decides what is `ambiguous`.
        views: The images. Every classifier sees every one.
        options: Only `gamma` applies.

    Raises:
        DemurError: A view cannot be read, or these models or options cannot be fused.
    """
    check_several(views)
    if isinstance(predictors, Predictor):
        predictors = [predictors]
    parsed = Options.parse(options)
    check_fusion(predictors, len(views), parsed)

    started = perf_counter()
    pixels = [list(map(predictor.manifest.input.pixels, views)) for predictor in predictors]
    with one_torch_thread():
        result = fuse_decoded(predictors, pixels, Arrival(perf_counter() - started), parsed)
    if isinstance(result, DemurError):
        raise result
    return result


def check_fusion(predictors: Sequence[Predictor], views: int, options: Options) -> None:
    """Raise DemurError unless these models can fuse this many views under these options."""
    Fusion([predictor.task for predictor in predictors], views, options)


def fuse_decoded(
    predictors: Sequence[Predictor],
    pixels: Sequence[Sequence[Pixels]],
    arrival: Arrival,
    options: Options,
) -> Fused | DemurError:
    """Fuse preprocessed views. `pixels` has a list of them for each predictor."""
    method = Fusion([predictor.task for predictor in predictors], len(pixels[0]), options)
    try:
        (result,) = _answer(method, pixels, [arrival], options, predictors[0].identity)
    except DeviceError:
        raise
    except DemurError as error:
        return error.detached()
    return cast(Fused | DemurError, result)


@torch.inference_mode()
def _answer(
    method: Method, images: Any, arrivals: list[Arrival], options: Options, model: ModelId
) -> list[Result]:
    """Take the four steps from pixels to answers, and time them.

    Raises:
        DeviceError: The GPU fails.
    """
    started = perf_counter()
    try:
        outputs = method.run_network(images, options)
        extracted = perf_counter()
        scores = method.score(outputs, options)
        flags = decide(scores, method.thresholds(options))
        decided = perf_counter()
        responses = method.respond(outputs, scores, flags, options)
    except RuntimeError as error:
        raise_if_gpu_failed(error)
        raise
    batch_seconds = perf_counter() - started

    features = milliseconds(extracted - started)
    uncertainty = milliseconds(decided - extracted)
    results: list[Result] = []
    for response, finite, arrival in zip(responses, scores.finite.tolist(), arrivals, strict=True):
        if not finite:
            results.append(not_finite_error())
            continue
        queue_seconds = 0.0 if arrival.queued_at is None else started - arrival.queued_at
        latency: Latency = {
            "decode": milliseconds(arrival.decode_seconds),
            "queue": milliseconds(queue_seconds),
            "features": features,
            "uncertainty": uncertainty,
            "total": milliseconds(arrival.decode_seconds + queue_seconds + batch_seconds),
        }
        response["model"] = model.copy()
        response["latency_ms"] = latency
        results.append(cast(Answer, response))
    return results
