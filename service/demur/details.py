"""What a caller can ask to have added to a classifier's answers."""

from typing import Any

import numpy as np
import torch

from demur.classifier import PAPER_PRIOR_PRECISION, Classifier, Features, activations
from demur.schema import Logits, Options, Prediction
from demur.uncertainty.intervals import conformal_rank
from demur.uncertainty.laplace.fusion import as_covariance
from demur.uncertainty.laplace.predictive import MOST_CLASSES_SAMPLED

_SPREAD = (0.05, 0.95)


def add_details(
    answers: list[Any], classifier: Classifier, outputs: Features, options: Options
) -> None:
    """An image at a time, since each of these can be large."""
    for row, answer in enumerate(answers):
        if not isinstance(answer, dict):
            continue
        own = [output[row : row + 1] for output in outputs]
        if options.logits:
            answer["logits"] = _logits(classifier, own, options)
        if options.coverage:
            answer["prediction_set"] = prediction_set(classifier, answer["pmf"], options.coverage)
        if options.spread:
            _add_spread(classifier, own, options, answer)  # type: ignore[arg-type]


@torch.inference_mode()
def _logits(classifier: Classifier, outputs: Features, options: Options) -> Logits:
    images, manifest = activations(outputs, classifier.weights), classifier.manifest
    if options.method == "votes":
        posterior, prior = classifier.published, PAPER_PRIOR_PRECISION
    else:
        posterior, prior = classifier.posterior, manifest.sampling.prior_precision
    classes = (
        images.logits[0].topk(min(MOST_CLASSES_SAMPLED, len(manifest.labels))).indices.sort().values
    )
    root = posterior.logit_root(posterior.project(images), prior)[:, classes]
    return {
        "classes": [manifest.labels[index] for index in classes.tolist()],
        "mean": images.logits[0, classes].tolist(),
        "covariance": as_covariance(root)[0].tolist(),
    }


def prediction_set(classifier: Classifier, pmf: list[float], coverage: float) -> list[str]:
    """Likeliest first. The best guess is always in, which can only add to the coverage."""
    truths = classifier.true_probabilities
    least = min(truths[conformal_rank(coverage, len(truths))], max(pmf))
    order = np.argsort(np.negative(pmf), kind="stable")
    return [classifier.manifest.labels[index] for index in order if pmf[index] >= least]


def _add_spread(
    classifier: Classifier, outputs: Features, options: Options, answer: Prediction
) -> None:
    (samples,), top = classifier.softmax_samples(outputs, options), answer["top"]
    order = np.argsort(np.negative(answer["pmf"]), kind="stable")[: len(top)]
    for candidate, ends in zip(top, np.quantile(samples[order], _SPREAD, axis=1).T, strict=True):
        candidate["spread"] = ends.tolist()
