"""An evaluation for the terminal."""

from demur.evaluation.promises import Promise
from demur.evaluation.results import Evaluation, RegressionEvaluation
from demur.evaluation.served import ServedError
from demur.system.text import percent, printable, table

Figures = tuple[list[str], list[list[tuple[str, ...]]]]


def describe_evaluation(evaluation: Evaluation | RegressionEvaluation) -> str:
    lines, tables = (
        _figures(evaluation)
        if isinstance(evaluation, Evaluation)
        else regression_figures(evaluation)
    )
    return "\n\n".join(["\n".join(map(printable, lines)), *map(table, tables)])


def verdict_tables(evaluation: Evaluation | RegressionEvaluation) -> list[list[tuple[str, ...]]]:
    """The error as served, if a review table gave it, and each promise. Headings come first."""
    tables = []
    heading: tuple[str, ...]
    if isinstance(evaluation, Evaluation) and evaluation.served:
        heading = ("Accepted as served", "labelled", "blank", "wrong", "error", "95% interval")
        tables.append([heading, *map(_served_row, evaluation.served)])
    if evaluation.promises:
        heading = ("Promise", "promised", "measured", "images", "")
        tables.append([heading, *map(_promise_row, evaluation.promises)])
    return tables


def _served_row(served: ServedError) -> tuple[str, ...]:
    return (
        "in all" if served.version is None else f"version {served.version}",
        f"{served.labelled:,}",
        f"{served.blank:,}",
        f"{served.wrong:,}",
        percent(served.error),
        " to ".join(map(percent, served.interval or [None])),
    )


def _promise_row(promise: Promise) -> tuple[str, ...]:
    return (
        promise.name,
        f"at most {percent(promise.promised)}",
        percent(promise.measured),
        f"{promise.images:,}",
        promise.verdict,
    )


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
    figures = [[head, *rows] for head, rows in tables.items() if rows]
    return [line, *evaluation.notes], [*verdict_tables(evaluation), *figures]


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
            (change.measure, percent(change.before), percent(change.after), change.verdict_in_words)
            for change in evaluation.changes
        ],
    }
    figures = [[heading, *rows] for heading, rows in tables.items() if rows]
    return lines, [*verdict_tables(evaluation), *figures]
