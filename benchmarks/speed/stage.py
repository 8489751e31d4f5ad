"""The uncertainty stage alone, on each device at hand. Its input is on the device already."""

from functools import partial

import numpy as np
import torch

import demur
from benchmarks.speed import images, networks
from benchmarks.speed.figures import spread, timed
from demur.runtime.backbone import Backbone, BackboneOutput
from demur.schema import Options
from demur.system.text import table
from demur.tasks.classification.laplace import LaplaceMethod
from demur.tasks.classification.scores import ClassScores
from demur.uncertainty.decision import Flags, decide

_BATCHES = {"cpu": (1, 64), "cuda": (1, 64, 1024, 16_384)}
_WARM_UP_RUNS = 10
_TIMED_RUNS = 30
_OPTIONS = Options()


def show() -> None:
    rows = [["", "classes", "batch", "images/s", "verdicts unlike the CPU's"]]
    cases = [(None, images.digits()), (networks.bundle("ResNet-18"), images.web_photos()[:64])]
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    for folder, files in cases:
        bundle = demur.read_bundle(folder)
        manifest = bundle.manifest
        pixels = np.array([manifest.input.frame(file) for file in files])
        on_cpu = Backbone(bundle.graph, manifest.layout).run(pixels)
        verdicts = {}
        for device in devices:
            method = demur.load(folder, device).task.calibrated
            output = on_cpu.to(method.head.device)
            scores, flags = _score_and_decide(method, output)
            verdicts[device] = np.stack([scores.pmf.argmax(1), *flags])
            differing = (verdicts[device] != verdicts["cpu"]).any(0).sum()
            unlike = f"{differing} of {len(files):,}" if device == "cuda" else ""
            for size in _BATCHES[device]:
                rates = _rates(method, output.rows(np.arange(size) % len(output)))
                classes = f"{len(manifest.labels):,}"
                rows.append([device, classes, f"{size:,}", spread(rates), unlike])
    print(table(rows))


@torch.inference_mode()
def _score_and_decide(method: LaplaceMethod, output: BackboneOutput) -> tuple[ClassScores, Flags]:
    scores = method.score(output, _OPTIONS)
    return scores, decide(scores, method.thresholds(_OPTIONS))


def _rates(method: LaplaceMethod, batch: BackboneOutput) -> list[float]:
    # Scoring ends by copying to the host, so the device has finished.
    stage = partial(_score_and_decide, method, batch)
    rates = [len(batch) / timed(stage) for _ in range(_WARM_UP_RUNS + _TIMED_RUNS)]
    return rates[_WARM_UP_RUNS:]
