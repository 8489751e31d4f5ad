"""What the two shortcuts change: reduced decoding, and int8."""

from dataclasses import replace

import numpy as np

import demur
from benchmarks.datasets import data_folder
from benchmarks.speed import images, networks
from demur.bundle.contents import ClassifierBundle
from demur.datasets.example import Example
from demur.datasets.sets import open_set
from demur.predictor import Predictor
from demur.schema import Prediction
from demur.system.text import table


def show_reduced_decoding() -> None:
    """On photos that neither bundle was fitted on."""
    bundles = {
        "1,000 classes": demur.read_bundle(networks.bundle("ResNet-18")),
        "flowers": _flowers("float32"),
    }
    pairs = {name: (_with_full_decoding(b), Predictor(b)) for name, b in bundles.items()}
    files = images.web_photos("imagenette/train")[:80] + images.web_photos("imagewoof")[:40]
    files += [example.source.read_bytes() for example in _flower_sets()[1]]
    answers = {name: [] for name in pairs}
    for file in images.enlarged(files):
        for name, pair in pairs.items():
            answers[name].append([predictor.predict(file) for predictor in pair])
    rows = [["", "same flag", "same class", "if sure", "PMF: median change", "most", "decode ms"]]
    rows += ([name, *_agreement(both)] for name, both in answers.items())
    print(f"{len(files)} photos\n{table(rows)}")


def _agreement(pairs: list[list[Prediction]]) -> list[str]:
    def column(field: str) -> np.ndarray:
        return np.array([[answer[field] for answer in pair] for pair in pairs]).swapaxes(0, 1)

    flags, classes = (np.equal(*column(field)) for field in ("outlier", "class_index"))
    shares = flags, classes, classes[column("confidence")[0] > 0.5]
    moves = np.abs(np.subtract(*column("pmf"))).max(1)
    times = [np.median([latency["decode"] for latency in side]) for side in column("latency_ms")]
    changes = f"{np.median(moves):.4f}", f"{moves.max():.3f}", "{:.0f} to {:.0f}".format(*times)
    return [*(f"{same.mean():.1%}" for same in shares), *changes]


def show_int8() -> None:
    print(demur.read_bundle(networks.bundle("ResNet-18", "int8")).manifest.quantisation)
    foreign = {
        name: open_set(data_folder() / name)
        for name in ("steel", "imagewoof/val", "imagenette/val")
    }
    rows, familiar = [["flowers", "right", "unfamiliar", *foreign]], _flower_sets()[1]
    for precision in ("float32", "int8"):
        predictor = Predictor(_flowers(precision))
        answers = [
            list(predictor.predict_many(e.source for e in part))
            for part in (familiar, *foreign.values())
        ]
        right = [a["class_index"] for a in answers[0]] == predictor.manifest.classes.indices_of(
            familiar
        )
        caught = (["unfamiliar" in answer["reasons"] for answer in part] for part in answers)
        rows.append([precision, *(f"{np.mean(events):.1%}" for events in (right, *caught))])
    print(table(rows))


def _flower_sets() -> tuple[list[Example], list[Example]]:
    """Those to export with, and a fifth to score."""
    examples = open_set(data_folder() / "flowers")
    return [example for row, example in enumerate(examples) if row % 5], examples[::5]


def _flowers(precision: str) -> ClassifierBundle:
    folder = networks.FOLDER / f"flowers-{precision}"
    if not folder.exists():
        model = networks.PHOTOS["ResNet-18"]
        demur.export_bundle(model, _flower_sets()[0], folder, new_head=True, precision=precision)
    return demur.read_bundle(folder)


def _with_full_decoding(bundle: ClassifierBundle) -> Predictor:
    assert bundle.manifest.input.reduced_decoding
    reading = replace(bundle.manifest.input, reduced_decoding=False)
    return Predictor(
        replace(bundle, manifest=bundle.manifest.model_copy(update={"input": reading}))
    )
