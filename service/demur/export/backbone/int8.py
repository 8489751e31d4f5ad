"""Export in int8, if that costs little accuracy."""

import logging
import random
from dataclasses import replace
from typing import get_args

import numpy as np
import torch

from demur.bundle.manifest import Precision, Quantisation
from demur.classifier import activations
from demur.datasets.example import Example
from demur.datasets.labels import UNLABELLED, Classes
from demur.errors import DataError, DemurError, ModelError
from demur.evaluation.scoring import Scored
from demur.export.backbone.splitting import SplitNetwork
from demur.export.fitting.curvature import fit_head
from demur.export.fitting.splits import Splits
from demur.graph.quantisation import quantised
from demur.images.streaming import decoded_batches
from demur.runtime.features import FeatureExtractor, FeatureSet
from demur.runtime.session import Session

DEFAULT_ACCURACY_LOSS = 0.02
_RANGE_IMAGES = 256

log = logging.getLogger("demur")


def check_precision(precision: Precision, limit: float | None, has_dropout: bool) -> None:
    rules = {
        f"--precision is one of {get_args(Precision)}": precision in get_args(Precision),
        "--max-accuracy-loss needs --precision int8": limit is None or precision == "int8",
        "--max-accuracy-loss is a share, such as 0.02 or 2%": 0 <= (limit or 0) <= 1,
        "--precision int8 does not go with --adf, --dropout or regression": not (
            has_dropout and precision == "int8"
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise DemurError(f"{rule}.")


def in_int8(extractor: SplitNetwork, examples: list[Example]) -> SplitNetwork:
    log.info("Quantising the network")
    sample = random.Random(0).sample(examples, min(_RANGE_IMAGES, len(examples)))
    batches = decoded_batches((e.source for e in sample), extractor.preprocessing.pixels, 8)
    images = [image for batch in batches for image, _ in batch if not isinstance(image, DemurError)]
    if not images:
        raise DataError("None of the images tried could be read.")
    return replace(extractor, graph=quantised(extractor.graph, np.array(images)))


def measure_loss(
    exact: SplitNetwork,
    splits: Splits,
    scored: Scored,
    classes: Classes,
    limit: float | None,
    device: torch.device,
) -> Quantisation:
    """`scored` are the quantised bundle's answers. Where an image has no label, the exact network's
    answer stands for one."""
    observer = FeatureExtractor(exact.preprocessing, Session(exact.graph, device.index))
    if exact.weights:
        weights = torch.from_numpy(exact.weights[0]).to(device)
    else:
        learnt = splits.sample.examples + splits.unsampled + splits.tuning.examples
        chunks = list(observer.stream(learnt, "Fitting in float32"))
        weights = fit_head(chunks, exact.width, classes, device)
    observed = FeatureSet.joined(observer.stream(scored.examples, "Comparing with float32"))
    kept = set(observed.examples)
    scored = scored.rows(np.array([example in kept for example in scored.examples]))
    before = activations(observed.outputs, weights).logits.argmax(1).cpu().numpy()
    after = scored.logits.argmax(1)
    truth = np.where(scored.labels == UNLABELLED, before, scored.labels)
    loss = (np.sum(before == truth) - np.sum(after == truth)) / len(truth)
    if loss > (limit := DEFAULT_ACCURACY_LOSS if limit is None else limit):
        unknown = "" if scored.all_labelled else " Without a label, any changed answer counts."
        raise ModelError(
            f"int8 loses the right answer on {loss:.2%} of {len(truth):,} unseen images, and the "
            f"limit is {limit:.2%}.{unknown} Leave out --precision, or raise --max-accuracy-loss."
        )
    known = loss if scored.all_labelled else None
    return Quantisation(images=len(truth), changed=np.mean(before != after), accuracy_loss=known)
