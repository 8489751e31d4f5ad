"""What the two shortcuts change: reduced decoding, and int8."""

from dataclasses import replace

import numpy as np

import demur
from benchmarks.datasets import data_folder
from benchmarks.speed import images, networks
from demur.bundle import Bundle
from demur.images.example import Example
from demur.images.sets import open_set
from demur.predictor import Predictor
from demur.summary import table


def show_reduced_decoding() -> None:
    """On photos that neither bundle was fitted on."""
    bundles = {
        "1,000 classes": demur.read_bundle(networks.bundle("ResNet-18")),
        "flowers": _flowers("float32"),
    }
    pairs = {name: (_with_full_decoding(b), Predictor(b)) for name, b in bundles.items()}
    files = images.web_photos("imagenette/train")[:300] + images.web_photos("imagewoof")[:100]
    files += [example.source.read_bytes() for example in _flower_sets()[1]]
    answers = {name: [] for name in pairs}
    for file in images.enlarged(files):
        for name, pair in pairs.items():
            answers[name].append([predictor.predict(file) for predictor in pair])
    rows = [
        ["", "photos", "same flag", "sure", "same class", "PMF: median change", "most", "decode ms"]
    ]
    for name, both in answers.items():
        sure = [a["class"] == b["class"] for a, b in both if a["confidence"] > 0.5]
        moves = [np.abs(np.subtract(a["pmf"], b["pmf"])).max() for a, b in both]
        times = np.median([[answer["latency_ms"]["decode"] for answer in pair] for pair in both], 0)
        rows.append(
            [
                name,
                str(len(both)),
                f"{np.mean([a['outlier'] == b['outlier'] for a, b in both]):.1%}",
                str(len(sure)),
                f"{np.mean(sure):.1%}",
                f"{np.median(moves):.4f}",
                f"{max(moves):.3f}",
                "{:.0f} to {:.0f}".format(*times),
            ]
        )
    print(table(rows))


def show_int8() -> None:
    rows = [["ResNet-18", "right", "unfamiliar", "steel caught", "dogs caught"]]
    for precision in ("float32", "int8"):
        predictor = demur.load(networks.bundle("ResNet-18", precision))
        unseen = open_set(data_folder() / "imagenette/train")
        rows.append([f"1,000 classes, {precision}", *_figures(predictor, unseen)])
    for precision in ("float32", "int8"):
        rows.append(
            [
                f"flowers, {precision}",
                *_figures(Predictor(_flowers(precision)), _flower_sets()[1]),
            ]
        )
    print(table(rows))


def _figures(predictor: Predictor, familiar: list[Example]) -> list[str]:
    sets = familiar, *(open_set(data_folder() / name) for name in ("steel", "imagewoof/val"))
    answers = [list(predictor.predict_many(e.source for e in examples)) for examples in sets]
    right = [a["class_index"] for a in answers[0]] == predictor.manifest.classes.numbers(familiar)
    caught = (["unfamiliar" in answer["reasons"] for answer in part] for part in answers)
    return [f"{np.mean(events):.1%}" for events in (right, *caught)]


def _flower_sets() -> tuple[list[Example], list[Example]]:
    """Those to export with, and a fifth to score."""
    examples = open_set(data_folder() / "flowers")
    return [example for row, example in enumerate(examples) if row % 5], examples[::5]


def _flowers(precision: str) -> Bundle:
    folder = networks.FOLDER / f"flowers-{precision}"
    if not folder.exists():
        model = networks.PHOTOS["ResNet-18"]
        demur.export_bundle(model, _flower_sets()[0], folder, new_head=True, precision=precision)
    return demur.read_bundle(folder)


def _with_full_decoding(bundle: Bundle) -> Predictor:
    assert bundle.manifest.input.reduced_decoding
    reading = replace(bundle.manifest.input, reduced_decoding=False)
    return Predictor(
        replace(bundle, manifest=bundle.manifest.model_copy(update={"input": reading}))
    )
