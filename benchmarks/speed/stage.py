"""The uncertainty stage alone, on each device at hand. Its input is on the device already."""

from functools import partial

import numpy as np
import torch
from demur.classifier import Classifier

import demur
from benchmarks.speed import images, networks
from benchmarks.speed.figures import spread, timed
from demur.runtime.session import Session
from demur.schema import Options
from demur.system.text import table

_BATCHES = {"cpu": (1, 64), "cuda": (1, 64, 1024, 16_384)}


def show() -> None:
    rows = [["", "classes", "batch", "images/s", "verdicts unlike the CPU's"]]
    cases = (None, images.digits()), (networks.bundle("ResNet-18"), images.web_photos()[:64])
    for folder, files in cases:
        bundle = demur.read_bundle(folder)
        outputs = Session(bundle.graph).run(np.array(list(map(bundle.manifest.input.frame, files))))
        expected = None
        for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
            judge = Classifier(bundle.manifest, bundle.arrays, torch.device(device)).judge
            verdicts = judge(outputs, Options())
            found = np.stack([verdicts.pmf.argmax(1), verdicts.ambiguous, verdicts.unfamiliar])
            expected = found if expected is None else expected
            unlike = (
                f"{(found != expected).any(0).sum()} of {len(files):,}" if device == "cuda" else ""
            )
            for size in _BATCHES[device]:
                batch = [
                    torch.from_numpy(np.resize(x, (size, *x.shape[1:]))).to(device) for x in outputs
                ]
                # It ends by copying to the host, so the device has finished.
                rates = [size / timed(partial(judge, batch, Options())) for _ in range(40)][10:]
                rows.append(
                    [device, f"{len(bundle.manifest.labels):,}", f"{size:,}", spread(rates), unlike]
                )
    print(table(rows))
