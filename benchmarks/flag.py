"""Measure the outlier flag beside pytorch-ood's detectors, as means over five splits."""

import argparse
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from benchmarks import datasets, guarantees
from benchmarks.trials import Memory, Trial, folds
from demur.datasets.example import Example
from demur.evaluation import metrics
from demur.evaluation.classification.methods import answers_by_method, quality
from demur.export.backbone.splitting import split_network
from demur.export.fitting.sets import Sets
from demur.export.sources.opening import open_model
from demur.images.augmentation import adjust_levels, as_jpeg
from demur.system.text import table
from examples import simulation

RATE = 0.01
HARMLESS = {
    "JPEG 75": partial(as_jpeg, quality=75),
    "256 pixels": lambda image: (
        ImageOps.contain(image, (256, 256), Image.LANCZOS) if max(image.size) > 256 else image
    ),
    "brighter": partial(adjust_levels, gain=1.1),
    "darker": partial(adjust_levels, gain=0.9),
    "black raised": partial(adjust_levels, gain=0.9, black=25.5),
    "black lowered": partial(adjust_levels, black=-25.5),
}


@dataclass
class Task:
    name: str
    kind: str
    memory: Memory
    examples: list[Example]
    """Images that the network never saw."""
    foreign: dict[str, list[Example]]
    training: list[Example] | None = None
    """None where a new head is fitted to `examples`."""

    def trials(self, examples: list[Example] | None = None) -> Iterator[Trial]:
        for given, test in folds(examples or self.examples):
            if self.training is None:
                yield Trial(self.memory, Sets(given, None), test)
            else:
                yield Trial(self.memory, Sets(self.training, given), test)


class Results:
    """Figures by table, row and column; each cell is the mean of what was added to it."""

    def __init__(self) -> None:
        self._cells = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))

    def add(self, title: str, row: str, columns: list[str], value: float) -> None:
        for column in columns:
            self._cells[title][row][column].append(value)

    def show(self) -> None:
        for title, rows in self._cells.items():
            columns = list(dict.fromkeys(column for row in rows.values() for column in row))
            digits = 1 if "%" in title else 4
            body = [
                [name, *(f"{np.mean(row[c]):.{digits}f}" if c in row else "" for c in columns)]
                for name, row in rows.items()
            ]
            print(f"\n{title}\n{table([['', *columns], *body])}")


def digit_tasks() -> Iterator[Task]:
    training, calibration = datasets.mnist_training_and_calibration()
    unseen, foreign = calibration + datasets.mnist_test(), datasets.foreign_to_digits()
    for name, extractor in datasets.digit_extractors().items():
        memory = Memory(extractor)
        for title, examples in {"training": training, "unseen": unseen, **foreign}.items():
            memory.learn(title, examples)
        yield Task(name, "digits", memory, unseen, foreign, training)


def photo_tasks(backbone: str) -> Iterator[Task]:
    sets = datasets.photo_sets()
    memory = Memory(split_network(open_model(backbone), sets["flowers"], {}, layers=0))
    for name, examples in sets.items():
        memory.learn(name, examples, altered_too=name != "dogs")
    for name in ("flowers", "steel", "imagenette"):
        # Imagenette has a dog among its classes.
        others = sets.keys() - {name, "dogs" if name == "imagenette" else name}
        yield Task(
            name, "photos", memory, sets[name], {other: sets[other] for other in sorted(others)}
        )


def far_pairs(task: Task, trial: Trial, results: Results) -> None:
    familiar = trial.scores(trial.splits.thresholds.examples + trial.test)
    served = "Served flag, default thresholds: % called unfamiliar"
    results.add(served, task.name, ["familiar"], 100 * trial.served(trial.test).unfamiliar.mean())
    for name, examples in task.foreign.items():
        results.add(served, task.name, [name], 100 * trial.served(examples).unfamiliar.mean())
        for detector, scores in trial.scores(examples).items():
            missed = 100 * (1 - metrics.tpr_at_fpr(familiar[detector], scores, RATE))
            title = "% missed at 1% false alarms"
            results.add(f"Far pairs: {title}", detector, ["all", task.kind], missed)
            results.add(f"Foreign to {task.name}: {title}", detector, [name], missed)


def near_pairs(task: Task, results: Results) -> None:
    for withheld in sorted({str(example.label) for example in task.examples}):
        foreign = [example for example in task.examples if example.label == withheld]
        for trial in task.trials([e for e in task.examples if e.label != withheld]):
            familiar = trial.scores(trial.splits.thresholds.examples + trial.test)
            for detector, scores in trial.scores(foreign).items():
                auroc = metrics.auroc(familiar[detector], scores)
                results.add("Near pairs: AUROC", detector, ["all", task.name], auroc)


def probabilities(task: Task, trial: Trial, results: Results) -> None:
    scored, manifest = trial.served(trial.test, labelled=True), trial.bundle.manifest
    methods = answers_by_method(scored, manifest)
    if task.kind == "digits":
        exact = replace(trial, covariance="full")
        scored = exact.served(trial.test, labelled=True)
        methods["demur, full covariance"] = answers_by_method(scored, manifest)["demur"]
    for method, answers in methods.items():
        measured = quality(answers, scored.labels, manifest.labels)
        results.add("Accuracy", method, [task.name], measured.accuracy)
        results.add("NLL", method, [task.name], measured.nll)
        results.add("AURC × 100", method, [task.name], 100 * measured.aurc)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="timm:resnet18.a1_in1k")
    parts = ["digits", "photos", "near", "harmless", "guarantees"]
    parser.add_argument("--skip", nargs="+", choices=parts, default=[])
    options, results = parser.parse_args(), Results()
    logging.getLogger("demur").setLevel(logging.ERROR)
    tasks = [] if "digits" in options.skip else list(digit_tasks())
    tasks += [] if "photos" in options.skip else photo_tasks(options.backbone)
    for task in tasks:
        twins = {
            name: task.memory.learn_changed(f"{task.name} {name}", task.examples, change)
            for name, change in HARMLESS.items()
            if "harmless" not in options.skip
        }
        for trial in task.trials():
            far_pairs(task, trial, results)
            probabilities(task, trial, results)
            for name, twin in twins.items():
                alarms = 100 * trial.served([twin[e] for e in trial.test]).unfamiliar.mean()
                results.add("Harmless changes: % called unfamiliar", task.name, [name], alarms)
        if task.kind == "photos" and "near" not in options.skip:
            near_pairs(task, results)
        if "guarantees" not in options.skip:
            pool = trial.served(trial.splits.thresholds.examples + trial.test).strangeness
            for column, value in simulation.false_alarms(pool, RATE).items():
                results.add("False alarms at 0.01, over 200 splits", task.name, [column], value)
    results.show()
    if "guarantees" not in options.skip:
        guarantees.show_error_bounds()
        guarantees.show_foreign_over_http()
        if "photos" not in options.skip:
            guarantees.show_cost(trial)


if __name__ == "__main__":
    main()
