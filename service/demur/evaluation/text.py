"""An evaluation for the terminal."""

from demur.evaluation.results import Evaluation, RegressionEvaluation
from demur.summary import Figures, percent, table
from demur.text import printable


def describe_evaluation(evaluation: Evaluation | RegressionEvaluation) -> str:
    lines, tables = (
        _figures(evaluation)
        if isinstance(evaluation, Evaluation)
        else regression_figures(evaluation)
    )
    return "\n\n".join(["\n".join(map(printable, lines)), *map(table, tables)])


def regression_figures(evaluation: RegressionEvaluation) -> Figures:
    model, outputs = evaluation.model, evaluation.outputs.items()
    line = (
        f"{model['name']} {model['version']} on {evaluation.images:,} familiar images: "
        f"{percent(evaluation.unfamiliar)} unfamiliar."
    )
    tables: dict[tuple[str, ...], list[tuple[str, ...]]] = {
        ("", "RMSE", "NLL", "coverage", "interval width"): [
            (name, f"{q.rmse:.4g}", f"{q.nll:.4f}", percent(q.coverage), f"{q.width:.4g}")
            for name, q in outputs
        ],
        ("Foreign", "flagged"): [(n, percent(share)) for n, share in evaluation.foreign.items()],
    }
    return [line, *evaluation.notes], [[head, *rows] for head, rows in tables.items() if rows]


def _figures(evaluation: Evaluation) -> Figures:
    model = evaluation.model
    lines = [
        f"{model['name']} {model['version']} on {evaluation.images:,} familiar images: "
        f"{percent(evaluation.flagged)} flagged, {percent(evaluation.unfamiliar)} unfamiliar.",
        *evaluation.notes,
    ]
    if evaluation.error_bound is not None:
        bound = percent(evaluation.error_bound)
        lines.append(f"With 95% confidence, at most {bound} of accepted answers are wrong.")
    tables: dict[tuple[str, ...], list[tuple[str, ...]]] = {
        ("", "accuracy", "flagged", "error if accepted", "NLL", "ECE", "AURC"): [
            (
                name,
                *map(percent, (quality.accuracy, quality.flagged, quality.accepted_error)),
                *(f"{value:.4f}" for value in (quality.nll, quality.ece, quality.aurc)),
            )
            for name, quality in evaluation.methods.items()
        ],
        **{
            (images, "AUROC", "caught at 1% false alarms", "flagged"): [
                (name, f"{found.auroc:.4f}", percent(found.caught), percent(found.flagged))
                for name, found in detections.items()
            ]
            for images, detections in evaluation.foreign.items()
        },
        ("Against the older bundle", "before", "after", ""): [
            (change.measure, percent(change.before), percent(change.after), change.verdict)
            for change in evaluation.changes
        ],
    }
    return lines, [[heading, *rows] for heading, rows in tables.items() if rows]
