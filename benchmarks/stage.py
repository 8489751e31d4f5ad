"""Images a second through the uncertainty stage alone, on each device at hand."""

import time

import numpy as np
import torch

import demur
from demur.classifier import Classifier
from demur.graph.runner import Runner
from demur.images.sets import open_set
from demur.schema import Options
from demur.summary import table


def main() -> None:
    bundle = demur.read_bundle()
    pixels = np.stack([example.source for example in open_set("tests/data/mnist.npz")])[..., None]
    outputs = Runner(bundle.graph).run(pixels)
    rows = [["device", "batch", "ms a batch", "images a second"]]
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        classifier = Classifier(bundle.manifest, bundle.arrays, torch.device(device))
        for size in (1, 64, len(pixels)):
            batch, times = [output[:size] for output in outputs], []
            for _ in range(60):
                start = time.perf_counter()
                classifier.judge(batch, Options())  # It ends by copying to the host.
                times.append(time.perf_counter() - start)
            seconds = np.median(times[10:])
            rows.append([device, f"{size:,}", f"{seconds * 1e3:.2f}", f"{size / seconds:,.0f}"])
    print(table(rows))


if __name__ == "__main__":
    main()
