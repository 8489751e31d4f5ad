"""A bundle and images in, predictions out: the one path that every interface takes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from demur.bundle import Bundle, Location, read_bundle
from demur.classifier import Classifier, Verdicts
from demur.errors import DemurError, ModelError, UnprocessableError
from demur.graph.runner import CUDA_PROVIDER, Runner, cuda_provider_installed
from demur.images.preprocessing import ImageLike, Pixels
from demur.images.streaming import batch_size, decoded_batches
from demur.schema import Latency, ModelId, Options, Prediction, Reason, milliseconds

_TOP_CLASSES = 5
_REASONS: list[list[Reason]] = [[], ["ambiguous"], ["unfamiliar"], ["ambiguous", "unfamiliar"]]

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
        self.manifest = bundle.manifest
        self.device = choose_device(device)
        self.batch_size = batch_size(self.manifest.input)
        self._id: ModelId = {"name": bundle.name, "version": bundle.manifest.version}
        self._runner = Runner(bundle.graph, self.device.index, threads)
        self._classifier = Classifier(bundle.manifest, bundle.arrays, self.device)
        if self.device.type == "cuda" and self._runner.provider != CUDA_PROVIDER:
            if not cuda_provider_installed():
                log.warning("The network runs on the CPU: install onnxruntime-gpu to move it.")
            elif device != "auto":
                raise DemurError("onnxruntime's CUDA provider did not start: check CUDA and cuDNN.")

    @property
    def hardware(self) -> str:
        return f"features on {self._runner.provider}, uncertainty on {self.device}"

    def predict(self, image: ImageLike, **options: Any) -> Prediction:
        """Classify a path, a file's bytes, a Pillow image or a uint8 array."""
        (result,) = self.predict_many([image], **options)
        if isinstance(result, DemurError):
            raise result
        return result

    def predict_many(
        self, images: Iterable[ImageLike], **options: Any
    ) -> Iterator[Prediction | DemurError]:
        """A result for each image, in order. One that fails yields its error."""
        parsed = Options.parse(options)
        if isinstance(images, str | bytes):
            raise DemurError("predict_many takes several images: for one, use predict.")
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
        return (options.samples or 0) > self.manifest.sampling.samples

    def predict_pixels(
        self, images: Sequence[Pixels], options: Options
    ) -> list[Prediction | DemurError]:
        """Classify one batch of preprocessed images."""
        start = perf_counter()
        try:
            outputs = self._runner.run(np.array(images))
        except ModelError as error:
            if len(images) == 1:
                return [error.detached()]
            # One image may be the cause, and must fail alone.
            return [self.predict_pixels([image], options)[0] for image in images]
        extracted = perf_counter()
        verdicts = self._classifier.judge(outputs, options)
        end = perf_counter()
        latency: Latency = {
            "decode": 0.0,
            "queue": 0.0,
            "features": milliseconds(extracted - start),
            "uncertainty": milliseconds(end - extracted),
            "total": milliseconds(end - start),
        }
        return list(self._predictions(verdicts, latency))

    def _predictions(
        self, verdicts: Verdicts, latency: Latency
    ) -> Iterator[Prediction | DemurError]:
        labels = self.manifest.labels
        finite = np.isfinite(verdicts.pmf.sum(1) + verdicts.strangeness)
        leaders = np.argsort(-verdicts.pmf, axis=1, kind="stable")[:, :_TOP_CLASSES]
        flags = verdicts.ambiguous + 2 * verdicts.unfamiliar
        columns = verdicts.pmf, leaders, verdicts.familiarity, flags, finite
        for pmf, top, familiarity, flag, sound in zip(*(c.tolist() for c in columns), strict=True):
            if not sound:
                yield UnprocessableError(
                    "The network's output for this image is not a number.", "not_finite"
                )
                continue
            best, reasons = top[0], list(_REASONS[flag])
            yield {
                "class": labels[best],
                "class_index": best,
                "confidence": pmf[best],
                "pmf": pmf,
                "top": [{"class": labels[index], "probability": pmf[index]} for index in top],
                "outlier": bool(reasons),
                "decision": None if reasons else labels[best],
                "reasons": reasons,
                "familiarity": familiarity,
                "model": self._id.copy(),
                "latency_ms": latency.copy(),
            }
