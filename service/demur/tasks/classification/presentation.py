"""A classifier's answers outside the predictor."""

from collections.abc import Mapping
from typing import Any


class PredictionPresenter:
    """The `Presenter` of classification."""

    def recognises(self, answer: Mapping[str, Any]) -> bool:
        return "pmf" in answer

    def from_json(self, reply: dict[str, Any]) -> dict[str, Any]:
        return reply

    def cells(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        cells = {"answer": answer["class"], "confidence": answer["confidence"]}
        if "prediction_set" in answer:
            cells["set"] = answer["prediction_set"]
        return cells

    def review_cells(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        confidence = f"{answer['confidence']:.4f}"
        return {"label": "", "predicted": answer["class"], "confidence": confidence}
