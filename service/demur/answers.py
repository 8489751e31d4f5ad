"""A batch's arrays as one answer for each image. A number that is not finite becomes an error."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from demur.classifier import Verdicts, VerdictsWithVariances
from demur.errors import DemurError, UnprocessableError
from demur.regressor import Estimates
from demur.schema import TOP_CLASSES, Estimate, Latency, ModelId, Prediction, Reason, Variance

_REASONS: list[list[Reason]] = [[], ["ambiguous"], ["unfamiliar"], ["ambiguous", "unfamiliar"]]


def predictions(
    verdicts: Verdicts, labels: list[str], model: ModelId, latency: Latency
) -> Iterator[Prediction | DemurError]:
    variances = verdicts.variances if isinstance(verdicts, VerdictsWithVariances) else {}
    finite = np.isfinite(verdicts.pmf.sum(1) + verdicts.strangeness)
    if variances:
        finite &= np.isfinite(variances["total"]).all(1)
    leaders = np.argsort(-verdicts.pmf, axis=1, kind="stable")[:, :TOP_CLASSES]
    flags = verdicts.ambiguous + 2 * verdicts.unfamiliar
    columns = verdicts.pmf, leaders, verdicts.familiarity, flags, finite
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for row, (pmf, top, familiarity, flag, sound) in enumerate(rows):
        best, reasons = top[0], list(_REASONS[flag])
        prediction: Prediction = {
            "class": labels[best],
            "class_index": best,
            "confidence": pmf[best],
            "pmf": pmf,
            "top": [{"class": labels[index], "probability": pmf[index]} for index in top],
            "outlier": bool(reasons),
            "decision": None if reasons else labels[best],
            "reasons": reasons,
            "familiarity": familiarity,
            "model": model.copy(),
            "latency_ms": latency.copy(),
        }
        if variances:
            own = {name: values[row].tolist() for name, values in variances.items()}
            prediction["variance"] = cast(Variance, own)
        yield prediction if sound else not_finite()


def estimates(
    batch: Estimates, names: list[str], model: ModelId, latency: Latency
) -> Iterator[Estimate | DemurError]:
    for row, unfamiliar in enumerate(batch.unfamiliar.tolist()):
        if not (np.isfinite(batch.strangeness[row]) and np.isfinite(batch.upper[row]).all()):
            yield not_finite()
            continue
        yield {
            "outputs": list(names),
            "mean": batch.mean[row],
            "variance": {name: values[row] for name, values in batch.variances.items()},
            "interval": {
                "coverage": batch.coverage,
                "lower": batch.lower[row],
                "upper": batch.upper[row],
            },
            "outlier": unfamiliar,
            "reasons": ["unfamiliar"] if unfamiliar else [],
            "familiarity": float(batch.familiarity[row]),
            "model": model.copy(),
            "latency_ms": latency.copy(),
        }


def not_finite() -> DemurError:
    return UnprocessableError("The network's output for this image is not a number.", "not_finite")
