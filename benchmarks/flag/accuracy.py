"""A new head's accuracy as it is served, beside a logistic regression on all of the images."""

import numpy as np

from benchmarks.flag.exports import export
from benchmarks.flag.networks import pretrained
from benchmarks.flag.photos import trials
from benchmarks.flag.plan import Plan
from benchmarks.flag.results import Results
from demur.export.fitting.head import fit_head
from demur.export.fitting.sets import Sets
from demur.runtime.devices import CPU
from demur.uncertainty.laplace.posterior import linear


def run(plan: Plan) -> None:
    """Print both accuracies on unseen images, from 150 images, where each of them counts most."""
    network = pretrained(plan.backbones[0])
    results = Results(f"A new head's accuracy from 150 images, on {network.name}")
    for trial in trials(plan, network.name, cut=True):
        served = export(network, Sets(trial.given, None))
        classes = served.bundle.manifest.classes
        truth = classes.indices_of(trial.unseen)
        answers = [answer["class_index"] for answer in served.answers(trial.unseen)]
        results.add("demur", trial.name, np.mean(answers == truth))

        head = fit_head([network.extractor.extract(trial.given, "Given")], classes, CPU)
        features = network.extractor.extract(trial.unseen, "Unseen").output.features
        guesses = linear(features, head).argmax(1).numpy()
        results.add("a fit on all images", trial.name, np.mean(guesses == truth))
    results.show_with_means()
