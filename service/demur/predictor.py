"""A bundle and images in, predictions out: the one path that every interface takes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from demur import answers
from demur.bundle.store import Bundle, Location, read_bundle
from demur.classifier import Classifier, Features
from demur.details import add_details
from demur.errors import DemurError, ModelError
from demur.images.preprocessing import Frames, Pixels, check_several
from demur.images.streaming import batch_size, decoded_batches
from demur.offers import check_options, noise_std
from demur.regressor import Regressor
from demur.runtime.mc_dropout import MCDropout
from demur.runtime.session import CUDA_PROVIDER, Session, cuda_provider_installed
from demur.schema import Answer, Latency, ModelId, Options, milliseconds

log = logging.getLogger("demur")


def load(bundle: Location | None = None, device: str = "auto") -> "Predictor":
    """Open a bundle for use in this process; with no path, the built-in `digits`."""
    return Predictor(read_bundle(bundle), device)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    chosen = "cuda:0" if name == "cuda" else name
    if chosen not in ("cpu", *gpus):
        raise DemurError(
            f"The device {name!r} is not available: torch {torch.__version__} finds "
            f"{', '.join(gpus) or 'no CUDA GPU'}. Use --device cpu or --device auto."
        )
    return torch.device(chosen)


class Predictor:
    def __init__(self, bundle: Bundle, device: str = "auto", threads: int | None = None) -> None:
        self.name = bundle.name
        self.manifest = manifest = bundle.manifest
        self.device = choose_device(device)
        self.identity: ModelId = {"name": bundle.name, "version": manifest.version}
        self._passes = MCDropout(bundle, self.device, threads) if manifest.dropout else None
        self.batch_size = self.costly_batch_size = batch_size(manifest.input)
        if self._passes:
            self.costly_batch_size = max(1, min(self.batch_size // 8, self._passes.batch_size))
        self.head: Classifier | Regressor
        if self._passes and manifest.regression:
            self.batch_size = min(self.batch_size, self._passes.batch_size)
            self.runner = self._passes.plain
            self.head = Regressor(manifest, bundle.arrays, self.device)
        else:
            self.runner = Session(bundle.graph, self.device.index, threads)
            self.head = Classifier(manifest, bundle.arrays, self.device)
        if self.device.type == "cuda" and self.runner.provider != CUDA_PROVIDER:
            if not cuda_provider_installed():
                log.warning("The network runs on the CPU: install onnxruntime-gpu to move it.")
            elif device != "auto":
                raise DemurError("onnxruntime's CUDA provider did not start: check CUDA and cuDNN.")

    @property
    def hardware(self) -> str:
        return f"features on {self.runner.provider}, uncertainty on {self.device}"

    def predict(self, image: Frames, **options: Any) -> Answer:
        """Answer for a path, a file's bytes, a Pillow image, a uint8 array, or a pair of frames."""
        (result,) = self.predict_many([image], **options)
        if isinstance(result, DemurError):
            raise result
        return result

    def predict_many(
        self, images: Iterable[Frames], **options: Any
    ) -> Iterator[Answer | DemurError]:
        """A result for each image, in order. One that fails yields its error."""
        check_options(parsed := Options.parse(options), self.manifest)
        check_several(images)
        for batch in decoded_batches(images, self.manifest.input.pixels, self.batch_size):
            readable = [item for item, _ in batch if not isinstance(item, DemurError)]
            results = iter(self.predict_pixels(readable, parsed) if readable else ())
            for item, seconds in batch:
                result = item if isinstance(item, DemurError) else next(results)
                if not isinstance(result, DemurError):
                    latency = result["latency_ms"]
                    latency["decode"] = milliseconds(seconds)
                    latency["total"] = round(latency["total"] + latency["decode"], 3)
                yield result

    def is_costly(self, options: Options) -> bool:
        """Whether the options ask for more work than the default does."""
        if self.manifest.regression:
            return noise_std(options) > 0
        many = (options.samples or 0) > self.manifest.sampling.samples
        return many or options.spread or options.method in ("dropout", "adf")

    def warm_up(self) -> None:
        """The first run at a size allocates memory and picks kernels; no client should wait."""
        image = np.random.default_rng(0).integers(0, 256, self.manifest.input.shape, np.uint8)
        dropout = self.manifest.dropout
        runs = [(self.batch_size, Options()), (1, Options())]
        if dropout:
            runs += [(1, Options(method="dropout", passes=2))]
            runs += [(1, Options(method="adf", passes=2))] * dropout.adf
        for size, options in runs:
            for result in self.predict_pixels([image] * size, options):
                if isinstance(result, DemurError):
                    raise ModelError(f"The bundle {self.name} fails on a trial image. {result}")

    def predict_pixels(
        self, images: Sequence[Pixels], options: Options
    ) -> list[Answer | DemurError]:
        """Answer one batch of preprocessed images, with options that have been checked."""
        try:
            return self._answers(np.array(images), options)
        except ModelError as error:
            if len(images) == 1:
                return [error.detached()]
        # One image may be the cause, and must fail alone.
        return [self.predict_pixels([image], options)[0] for image in images]

    def _answers(self, images: Pixels, options: Options) -> list[Answer | DemurError]:
        head, labels, noise = self.head, self.manifest.labels, noise_std(options)
        start = perf_counter()
        if isinstance(head, Regressor):
            assert self._passes is not None
            spread, extracted = self._passes.spread(images, noise, options), perf_counter()
            batch, latency = head.judge(*spread, noise, options), latency_since(start, extracted)
            return list(answers.estimates(batch, labels, self.identity, latency))
        if self._passes and options.method in ("dropout", "adf"):
            passed, extracted = self._passes.run(images, noise, options.passes), perf_counter()
            outputs: Features = passed.outputs
            verdicts = head.judge_passes(passed, noise, options)
        else:
            outputs, extracted = self._features(images), perf_counter()
            verdicts = head.judge(outputs, options)
        latency = latency_since(start, extracted)
        results: list[Answer | DemurError]
        results = list(answers.predictions(verdicts, labels, self.identity, latency))
        if options.logits or options.coverage or options.spread:
            add_details(results, head, outputs, options)
        return results

    def _features(self, images: Pixels) -> Features:
        if self.runner.provider == CUDA_PROVIDER and not self.runner.fixed_batch:
            return list(map(from_dlpack, self.runner.run_on_device(images)))
        return self.runner.run(images)


def latency_since(start: float, extracted: float) -> Latency:
    end = perf_counter()
    return {
        "decode": 0.0,
        "queue": 0.0,
        "features": milliseconds(extracted - start),
        "uncertainty": milliseconds(end - extracted),
        "total": milliseconds(end - start),
    }
