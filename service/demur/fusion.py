"""One prediction from several views of one object, by one classifier or several."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demur import answers
from demur.classifier import Classifier, Verdicts, activations
from demur.errors import DemurError, TooLargeError, UnprocessableError
from demur.images.preprocessing import ImageLike, Pixels, check_several
from demur.predictor import Predictor, latency_since
from demur.schema import Fused, Options, View
from demur.uncertainty.laplace.fusion import pooled
from demur.uncertainty.laplace.predictive import mean_softmax

MAX_VIEWS = 32


def fuse(
    predictors: Predictor | Sequence[Predictor], views: Sequence[ImageLike], **options: Any
) -> Fused:
    """Every classifier sees every view. The first one's threshold decides what is `ambiguous`."""
    check_several(views)
    predictors = [predictors] if isinstance(predictors, Predictor) else predictors
    check_fusion(predictors, len(views), parsed := Options.parse(options))
    pixels = [[p.manifest.input.pixels(view) for view in views] for p in predictors]
    return fuse_pixels(predictors, pixels, parsed)


def check_fusion(predictors: Sequence[Predictor], views: int, options: Options) -> None:
    if views > MAX_VIEWS:
        raise TooLargeError(f"At most {MAX_VIEWS} views can be fused.", "too_many_files")
    manifests = [predictor.manifest for predictor in predictors]
    faults = {
        "Fusion takes at least one model and one view.": not (views and manifests),
        "Only classifiers can be fused.": any(manifest.regression for manifest in manifests),
        "The models must have the same labels, in the same order.": any(
            manifest.labels != manifests[0].labels for manifest in manifests
        ),
        "Fusion takes no option but gamma.": options != Options(gamma=options.gamma),
    }
    for fault, found in faults.items():
        if found:
            raise UnprocessableError(fault, "invalid_option")


@torch.inference_mode()
def fuse_pixels(
    predictors: Sequence[Predictor], pixels: Sequence[Sequence[Pixels]], options: Options
) -> Fused:
    """`pixels` has the views for each predictor."""
    start = perf_counter()
    seen = [_Seen(*pair) for pair in zip(predictors, pixels, strict=True)]
    extracted, first = perf_counter(), predictors[0]
    # The same bundle under two names knows nothing new.
    distinct = list({one.predictor.manifest.version: one for one in seen}.values())
    unfamiliar = np.concatenate([one.verdicts.unfamiliar for one in distinct])
    for one in seen:
        one.used = ~one.verdicts.unfamiliar | unfamiliar.all()
    mean, root = pooled([one.gaussian() for one in distinct if one.used.any()])
    pmf = mean_softmax(mean, root, seen[0].classifier.noise()).cpu().numpy().astype(np.float64)
    gamma = first.manifest.thresholds.confidence if options.gamma is None else options.gamma
    familiarity = np.sort(np.concatenate([one.verdicts.familiarity for one in distinct]))
    verdicts = Verdicts(
        pmf,
        strangeness=np.zeros(1),
        familiarity=familiarity[[len(familiarity) // 2]],
        ambiguous=pmf.max(1) < gamma,
        # Or among many views of a foreign object, one lucky one would be enough.
        unfamiliar=np.array([unfamiliar.mean() > 0.5]),
    )
    latency = latency_since(start, extracted)
    (result,) = answers.predictions(verdicts, first.manifest.labels, first.identity, latency)
    if isinstance(result, DemurError):
        raise result
    return {**result, "views": [view for one in seen for view in one.views()]}


class _Seen:
    """One classifier's opinion of each view. A frame that is sent twice is looked at once."""

    def __init__(self, predictor: Predictor, pixels: Sequence[Pixels]) -> None:
        assert isinstance(predictor.head, Classifier)
        self.predictor, self.classifier = predictor, predictor.head
        rows = {image.tobytes(): image for image in pixels}
        self._rows = [list(rows).index(image.tobytes()) for image in pixels]
        self._outputs = predictor.runner.run(np.array(list(rows.values())))
        self.verdicts = self.classifier.judge(self._outputs, Options())
        if not np.isfinite(self.verdicts.pmf.sum() + self.verdicts.strangeness.sum()):
            raise answers.not_finite()
        self.used = ~self.verdicts.unfamiliar

    def gaussian(self) -> tuple[Tensor, Tensor]:
        """Of the views' mean logits, each weighted by its confidence.

        The views share the weights, so two of them have the covariance JᵢPJⱼᵀ. Logits are linear in
        the features, so one pass through the posterior with the mean features adds all of those up.
        """
        shares = (self.verdicts.pmf.max(1) * self.used).astype(np.float32)
        mixture = [np.tensordot(shares[None] / shares.sum(), output, 1) for output in self._outputs]
        images = activations(mixture, self.classifier.weights)
        return self.classifier.logit_gaussian(images, Options())

    def views(self) -> list[View]:
        verdicts, labels = self.verdicts, self.predictor.manifest.labels
        return [
            {
                "model": self.predictor.name,
                "class": labels[verdicts.pmf[row].argmax()],
                "confidence": float(verdicts.pmf[row].max()),
                "familiarity": float(verdicts.familiarity[row]),
                "used": bool(self.used[row]),
            }
            for row in self._rows
        ]
