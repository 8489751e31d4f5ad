"""A regression's answers outside the predictor."""

from collections.abc import Mapping
from typing import Any


class EstimatePresenter:
    """The `Presenter` of regression."""

    def recognises(self, answer: Mapping[str, Any]) -> bool:
        return "interval" in answer

    def from_json(self, reply: dict[str, Any]) -> dict[str, Any]:
        interval = dict(reply["interval"])
        interval["lower"] = _array(interval["lower"])
        interval["upper"] = _array(interval["upper"])
        variance = {name: _array(values) for name, values in reply["variance"].items()}
        return reply | {"mean": _array(reply["mean"]), "interval": interval, "variance": variance}

    def cells(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        if answer["mean"].ndim > 1:
            return {"answer": "a dense output, which --json prints"}
        interval = answer["interval"]
        rows = zip(answer["mean"], interval["lower"], interval["upper"], strict=True)
        outputs = [f"{mean:.4g} ({lower:.4g} to {upper:.4g})" for mean, lower, upper in rows]
        return {"answer": "  ".join(outputs)}

    def review_cells(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        if answer["mean"].ndim > 1:
            return {"target": ""}
        return dict.fromkeys(answer["outputs"], "")


def _array(values: list[Any]) -> Any:
    # Every command's parser loads this module, and `--help` should not wait for numpy.
    import numpy as np

    return np.array(values, np.float32)
