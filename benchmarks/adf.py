"""ADF's data variance beside sampled noise, and its speed beside a loop in eager PyTorch."""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import timm
import torch
from torch import nn

import demur
from benchmarks import datasets, eager, regressions
from benchmarks.datasets import BUILD, data_folder
from demur.datasets.example import Example
from demur.datasets.sets import open_set
from demur.export.fitting.dropout import NoiseSampler
from demur.predictor import Decoded, Predictor
from demur.runtime.devices import CPU
from demur.runtime.mc_dropout import MCDropout
from demur.schema import Options
from demur.system.text import table

NOISE = (0.01, 0.03, 0.07, 0.14, 0.2)
"""All but the last lie between the levels that the correction is fitted at."""


class Subject(NamedTuple):
    bundle: Path | None
    unseen: list[Example]
    draws: int
    network: nn.Module | None = None


def paper_network() -> Subject:
    bundle = datasets.paper_bundle(adf=True)
    return Subject(bundle, datasets.mnist_test()[:200], 200, datasets.paper_network())


def steering() -> Subject:
    _, earlier, later = regressions.driving()
    bundle = regressions.steering_bundle(earlier)
    return Subject(bundle, later[::2], 100, regressions.steering_network())


def resnet() -> Subject:
    folder, name = data_folder() / "imagenette", "resnet18.a1_in1k"
    unseen, calibration = open_set(folder / "val")[::17], open_set(folder / "train")[1::3]
    fitting, out = open_set(folder / "train")[::3], BUILD / "resnet18-adf"
    demur.export_bundle(f"timm:{name}", fitting, out, calibration=calibration, adf=True)
    return Subject(out, unseen, 48, timm.create_model(name, pretrained=True).eval())


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "MLP": paper_network,
    "CNN": lambda: Subject(None, datasets.mnist_test()[:200], 200),
    "steering": steering,
    "ResNet-18": resnet,
}


def agreement(subject: Subject) -> None:
    bundle = demur.read_bundle(subject.bundle)
    predictor = Predictor(bundle)
    manifest = bundle.manifest
    images = np.array([manifest.input.pixels(example.source) for example in subject.unseen])
    head = None if manifest.task == "regression" else bundle.state.posterior.weights[0]
    sampler = NoiseSampler(bundle.graph, head, CPU, seed=1)

    def variances(pixels: np.ndarray, **options: object) -> dict[str, np.ndarray]:
        batch = [Decoded(image) for image in pixels]
        answers = predictor.predict_decoded(batch, Options(method="adf", **options))
        return {k: np.array([a["variance"][k] for a in answers]) for k in ("data", "model")}

    clean = variances(images, noise_std=0)["model"].mean()
    rows = [("noise", "median ratio", "within 3×", "uncorrected", "model variance, noisy image")]
    for noise in NOISE:
        sampled = sampler.variance(images, noise, subject.draws)[..., 0].numpy()
        sampled = sampled.clip(min=1e-30)  # A frame may switch off every unit.
        ratios = variances(images, noise_std=noise)["data"] / sampled
        few = slice(max(2, len(images) // 4))
        raw = variances(images[few], noise_std=noise, corrected=False)["data"] / sampled[few]
        noisy = np.random.default_rng(0).normal(images, 255 * noise).round().clip(0, 255)
        model = variances(noisy.astype(np.uint8), noise_std=noise)["model"].mean()
        near = np.mean((ratios > 1 / 3) & (ratios < 3))
        figures = f"{np.median(ratios):.2f}", f"{near:.0%}", f"{np.median(raw):.2g}"
        rows.append((str(noise), *figures, f"× {model / clean:.2f}"))
    print(manifest.dropout, table(rows), sep="\n")


def speed(subject: Subject) -> None:
    """One image at a time, with every core for each. demur's time includes the PMF and the flag."""
    bundle = demur.read_bundle(subject.bundle)
    predictor = Predictor(bundle)
    manifest = bundle.manifest
    preprocessing = manifest.input
    dropout = manifest.dropout
    centred = manifest.task == "regression"
    passes = MCDropout(bundle.graph, bundle.dropout_graphs, manifest.layout, dropout, centred)
    masks = passes.masks()
    loop = eager.Loop(subject.network, dropout.layers, torch.from_numpy(masks))
    gain, offset = (
        torch.tensor(x, dtype=torch.float32).view(-1, 1, 1) for x in preprocessing.affine
    )
    options = Options(method="adf", noise_std=0.05, corrected=False)
    times: dict[str, list[float]] = {"demur": [], "eager": [], "eager, first layers once": []}
    for example in subject.unseen[:11]:
        pixels = preprocessing.pixels(example.source)
        mean = torch.tensor(pixels).permute(2, 0, 1)[None] * gain + offset
        image = eager.Gaussian(mean, (255 * 0.05 * gain).square().expand_as(mean).contiguous())
        for name, seconds in times.items():
            start = perf_counter()
            if name == "demur":
                variance = predictor.predict_decoded([Decoded(pixels)], options)[0]["variance"]
            else:
                _, data, model = loop.run(image, trunk_once=name != "eager")
            seconds.append(perf_counter() - start)
        np.testing.assert_allclose([data, model], [variance["data"], variance["model"]], rtol=0.01)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    for name, median in medians.items():
        print(f"{name}: {1e3 * median:.1f} ms ({median / medians['demur']:.1f}×)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    for name in parser.parse_args().only:
        start = perf_counter()
        subject = SUBJECTS[name]()
        print(f"\n{name}, ready in {perf_counter() - start:.0f} s", flush=True)
        agreement(subject)
        if subject.network:
            speed(subject)


if __name__ == "__main__":
    main()
