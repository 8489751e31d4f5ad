"""Take a fused answer apart, so that each of its views can be kept as an image of its own.

An answer's `views` lists all the views for the first model, then all for the second, and so on.
"""

from demur.schema import Fused, View


def model_names(answer: Fused, view_count: int) -> list[str]:
    """Return the names of the models whose opinions were fused."""
    return [opinion["model"] for opinion in answer["views"][::view_count]]


def answers_by_view(answer: Fused, view_count: int) -> list[Fused]:
    """Return the answer as it applies to each view."""
    answers = []
    for view in range(view_count):
        opinions = answer["views"][view::view_count]
        answers.append(_answer_for_view(answer, opinions))
    return answers


def _answer_for_view(answer: Fused, opinions: list[View]) -> Fused:
    """A view that every model left out is unfamiliar, although the answer was accepted."""
    own = answer.copy()
    own["familiarity"] = opinions[0]["familiarity"]
    is_used = any(opinion["used"] for opinion in opinions)
    if not is_used and not answer["outlier"]:
        own["reasons"] = ["unfamiliar"]
    return own
