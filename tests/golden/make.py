"""Write small bundles and their answers with the installed demur, which must be a release.

    python tests/golden/make.py tests/golden/format-1

Run it once for each released format. What it wrote is never written again.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import demur

DATA = Path(__file__).parents[1] / "data"
SIDE = 8
CLASSES = 4
FITTING = slice(0, 600)
CALIBRATION = slice(600, 1100)
ASKED = slice(1100, 1106)

EXPORTS = {
    "plain": {"max_error": 0.1, "max_miss": {"1": 0.2}},
    "layers": {"layers": 2},
    "full": {"covariance": "full"},
    "kronecker": {"covariance": "kronecker", "size": SIDE, "fit": "crop", "resize": 10},
    "int8": {"precision": "int8", "max_accuracy_loss": 0.1},
    "adf": {"adf": True},
    "new-head": {"new_head": True},
}
CLASSIFIER_OPTIONS = [{}, {"method": "votes"}, {"logits": True, "spread": True, "coverage": 0.9}]
FURTHER_OPTIONS = {"adf": [{"method": "dropout"}, {"method": "adf", "noise_std": 0.05}]}
REGRESSION_OPTIONS = [{}, {"noise_std": 0.05, "coverage": 0.8}]


def digits():
    with np.load(DATA / "mnist.npz") as archive:
        images = archive["images"]
        labels = archive["labels"]
    return images[labels < CLASSES], labels[labels < CLASSES]


def trained(images, truth, outputs, loss):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 8, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * 4 * 4, 24),
        nn.ReLU(),
        nn.Linear(24, 12),
        nn.ReLU(),
        nn.Linear(12, outputs),
    )
    small = [Image.fromarray(image).resize((SIDE, SIDE), Image.BILINEAR) for image in images]
    inputs = torch.from_numpy(np.array(small))[:, None] / 255
    optimiser = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(120):
        optimiser.zero_grad()
        loss(network(inputs), torch.from_numpy(truth)).backward()
        optimiser.step()
    return network.eval()


def with_dead_frames(images, count):
    images = images.copy()
    images[:count] = np.random.default_rng(count).integers(0, 4, images[:count].shape)
    return images


def export(network, out, fitting, calibration, **options):
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(f"{scratch}/fitting.npz", **fitting)
        np.savez(f"{scratch}/calibration.npz", **calibration)
        options = {"size": SIDE, "scale": 1 / 255, "fit": "stretch"} | options
        demur.export_bundle(
            network,
            f"{scratch}/fitting.npz",
            out,
            calibration=f"{scratch}/calibration.npz",
            **options,
        )


def record_answers(bundle, images, option_sets):
    predictor = demur.load(bundle, "cpu")
    cases = []
    for options in option_sets:
        answers = list(predictor.predict_many(list(images), **options))
        for answer in answers:
            del answer["latency_ms"]
        cases.append({"options": options, "answers": answers})
    text = json.dumps(cases, default=np.ndarray.tolist)
    bundle.with_suffix(".json").write_text(text + "\n")


def main(out):
    images, labels = digits()
    with np.load(DATA / "fashion.npz") as archive:
        foreign = archive["images"][:3]
    blank = np.zeros_like(images[:1])
    asked = np.concatenate([images[ASKED], foreign, blank])
    out.mkdir(parents=True)
    np.save(out / "images.npy", asked)

    truth = labels[FITTING].astype(np.int64)
    classifier = trained(images[FITTING], truth, CLASSES, nn.functional.cross_entropy)
    fitting = {"images": images[FITTING], "labels": labels[FITTING]}
    calibration = {"images": images[CALIBRATION], "labels": labels[CALIBRATION]}
    for name, options in EXPORTS.items():
        export(classifier, out / name, fitting, calibration, **options)
        record_answers(out / name, asked, CLASSIFIER_OPTIONS + FURTHER_OPTIONS.get(name, []))

    # These two have no recorded answers: later versions mend them on loading.
    spoilt = calibration | {"images": with_dead_frames(calibration["images"], 10)}
    export(classifier, out / "dead-frames-in-calibration", fitting, spoilt)
    spoilt_fitting = fitting | {"images": with_dead_frames(fitting["images"], 12)}
    export(classifier, out / "dead-frames-in-both", spoilt_fitting, spoilt)

    ink = np.column_stack([images.mean((1, 2)), images[:, :14].mean((1, 2))]).astype("f") / 50
    regressor = trained(images[FITTING], ink[FITTING], 2, nn.functional.mse_loss)
    fitting = {"images": images[FITTING], "targets": ink[FITTING]}
    calibration = {"images": images[CALIBRATION], "targets": ink[CALIBRATION]}
    export(regressor, out / "regression", fitting, calibration, task="regression")
    record_answers(out / "regression", asked, REGRESSION_OPTIONS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
