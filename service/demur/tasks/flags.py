"""The fields in which the answers of every task carry the flag."""

from demur.schema import Reason
from demur.tasks.protocol import Field, Response
from demur.uncertainty.decision import Flags, Scores

FLAG_FIELDS = {
    "outlier": Field("BOOL", []),
    "reasons": Field("BYTES", [], ",".join),
    "familiarity": Field("FP32", []),
}


def flag_responses(scores: Scores, flags: Flags) -> list[Response]:
    """Return those fields for each image."""
    responses = []
    rows = zip(
        flags.ambiguous.tolist(),
        flags.unfamiliar.tolist(),
        scores.familiarity.tolist(),
        strict=True,
    )
    for ambiguous, unfamiliar, familiarity in rows:
        reasons: list[Reason] = []
        if ambiguous:
            reasons.append("ambiguous")
        if unfamiliar:
            reasons.append("unfamiliar")
        responses.append({"outlier": bool(reasons), "reasons": reasons, "familiarity": familiarity})
    return responses
