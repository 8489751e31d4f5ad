"""Export's time and peak memory with ten times the images, and evaluation's with many classes."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import torch

import demur
from benchmarks import datasets
from demur.datasets.example import Example
from demur.export.sources.conversion import convert_module
from demur.images.streaming import batch_size, decoded_batches
from demur.runtime.session import Session
from demur.system.text import table

FOLDER = datasets.BUILD / "export"
MANY_CLASSES = "evaluating 2,000 classes"


def write_table(examples: list[Example], name: str) -> Path:
    (FOLDER / name).write_text("\n".join(f"{e.source.resolve()},{e.label or ''}" for e in examples))
    return FOLDER / name


def as_files(examples: list[Example], name: str) -> list[Example]:
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    paths = [FOLDER / name / f"{row}.png" for row in range(len(examples))]
    for path, example in zip(paths, examples, strict=True):
        path.write_bytes(datasets.png(example))
    return [Example("", path, e.label) for path, e in zip(paths, examples, strict=True)]


def run(*arguments: str | Path) -> tuple[float, float]:
    """A command's seconds and peak megabytes."""
    command = [sys.executable, "-m", "demur", *arguments]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def export(model: str, examples: list[Example], held_out: list[Example]) -> tuple[float, float]:
    data = [
        "--data",
        write_table(examples, "fit.csv"),
        "--calibration",
        write_table(held_out, "val.csv"),
    ]
    return run("export", model, *data, "--out", FOLDER / "bundle")


def one_pass(examples: list[Example]) -> float:
    """Seconds to decode the images and run the last bundle's graph on them."""
    bundle = demur.read_bundle(FOLDER / "bundle")
    runner, preprocessing = Session(bundle.graph), bundle.manifest.input
    start, sources = time.perf_counter(), [example.source for example in examples]
    for batch in decoded_batches(sources, preprocessing.pixels, batch_size(preprocessing)):
        runner.run(np.array([pixels for pixels, _ in batch]))
    return time.perf_counter() - start


def nearest_pattern(patterns: np.ndarray) -> torch.nn.Module:
    """A network that tells noisy copies of some patterns apart, by 64 random features."""
    torch.manual_seed(0)
    features = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 64), torch.nn.Tanh())
    head = torch.nn.Linear(64, len(patterns))
    with torch.no_grad():
        centres = features(torch.from_numpy(patterns).float() / 255)
        head.weight.copy_(100 * centres)
        head.bias.copy_(-50 * centres.square().sum(1))
    return torch.nn.Sequential(features, head).eval()


def measure_evaluation() -> None:
    random = np.random.default_rng(0)
    patterns = random.integers(0, 256, (2000, 16, 16))
    model, _ = convert_module(nearest_pattern(patterns), (16, 16), channels=[1], frames=1)
    network = FOLDER / "patterns.onnx"
    onnx.save(model, network)

    def noisy_copies(count: int) -> Path:
        labels = np.arange(count) % len(patterns)
        images = random.normal(patterns[labels], 80).clip(0, 255).astype(np.uint8)
        file = FOLDER / f"patterns-{count}.npz"
        np.savez(file, images=images, labels=labels)
        return file

    bundle = FOLDER / "patterns"
    names = FOLDER / "patterns.txt"
    names.write_text("\n".join(f"pattern {number}" for number in range(len(patterns))))
    run(
        "export",
        network,
        "--data",
        noisy_copies(2000),
        "--unseen",
        "--labels",
        names,
        "--out",
        bundle,
    )
    rows = [[MANY_CLASSES, "peak MB"]]
    for count in (1600, 16_000):
        options = ["--against", bundle, "--out", FOLDER / "report.html"]
        _, memory = run("evaluate", bundle, "--data", noisy_copies(count), *options)
        rows.append([f"{count:,} images", f"{memory:.0f}"])
    print(table(rows))


def measure_exports(only: str) -> None:
    training, calibration = datasets.mnist_training_and_calibration()
    digits, held_out_digits = as_files(training, "train"), as_files(calibration[:2000], "val")
    paper_model, _ = convert_module(datasets.paper_network(), (28, 28), channels=[1], frames=1)
    onnx.save(paper_model, FOLDER / "paper.onnx")
    sets = datasets.photo_sets()
    photos = [
        Example("", e.source) for name in ("imagenette", "flowers", "steel") for e in sets[name]
    ]
    dogs = [Example("", example.source) for example in sets["dogs"][::4]]
    # Photos repeat, to pass the 1,000 whose altered copies are a fixed cost.
    cases = {
        "the paper's network": (str(FOLDER / "paper.onnx"), digits, held_out_digits),
        "ResNet-18, 1,000 classes": ("timm:resnet18.a1_in1k", (photos * 3)[:10_000], dogs),
    }
    rows = [["", "images", "seconds", "peak MB", "fixed cost, s", "added time / one pass"]]
    for name, (model, examples, held_out) in cases.items():
        if only not in name:
            continue
        tenth = examples[::10]
        (few, few_memory), (many, memory) = (export(model, x, held_out) for x in (tenth, examples))
        each = (many - few) / (len(examples) - len(tenth))
        timed = examples if many < 60 else tenth
        ratio = each / (one_pass(timed) / len(timed))
        rows.append([name, f"{len(tenth):,}", f"{few:.1f}", f"{few_memory:.0f}", "", ""])
        figures = f"{many:.1f}", f"{memory:.0f}", f"{few - each * len(tenth):.1f}", f"{ratio:.2f}"
        rows.append(["", f"{len(examples):,}", *figures])
    print(table(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the name of the case to run")
    only = parser.parse_args().only
    FOLDER.mkdir(parents=True, exist_ok=True)
    if only in MANY_CLASSES:
        measure_evaluation()
    if not only or only not in MANY_CLASSES:
        measure_exports(only)


if __name__ == "__main__":
    main()
