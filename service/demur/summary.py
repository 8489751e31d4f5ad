"""Bundles and their measurements in words."""

from collections.abc import Sequence

from demur.bundle.manifest import DEFAULT_FALSE_ALARM_RATE, Manifest, Quantisation
from demur.bundle.store import Bundle
from demur.images.preprocessing import Preprocessing
from demur.system.text import printable

_LABELS_SHOWN = 12

Figures = tuple[list[str], list[list[tuple[str, ...]]]]
"""Some sentences, and tables whose first rows are headings."""


def describe(bundle: Bundle) -> str:
    """What a bundle holds and promises."""
    manifest, dropout = bundle.manifest, bundle.manifest.dropout
    rows = [
        ("Bundle", f"{bundle.name}, version {manifest.version}, written {manifest.created}"),
        ("Outputs" if manifest.regression else "Classes", _outputs(manifest)),
        ("Input", _input(manifest.input)),
        *(() if manifest.regression else _classifier_settings(manifest)),
        ("Unfamiliar", f"familiarity of {manifest.thresholds.familiarity:.3g} or less"),
    ]
    if manifest.quantisation:
        rows.append(("Precision", _precision(manifest.quantisation)))
    if dropout:
        settings = f"rate {dropout.rate:g}, in {dropout.layers} layers, {dropout.passes} passes"
        rows.append(("Dropout", settings + ", with ADF" * dropout.adf))
    rows += (("" if n else "Promises", promise) for n, promise in enumerate(promises(manifest)))
    text = "\n".join(printable(f"{title:<12}{value}") for title, value in rows)
    lines, tables = (interval_figures if manifest.regression else _threshold_figures)(manifest)
    return "\n".join([text, *[""] * len(lines), *lines, *map(table, tables)])


def interval_figures(manifest: Manifest) -> Figures:
    assert manifest.regression is not None
    measured = zip(
        manifest.labels, manifest.regression.rmse, manifest.regression.width, strict=True
    )
    rows = [(name, f"{rmse:.4g}", f"{width:.4g}") for name, rmse, width in measured]
    line = f"On the {manifest.regression.images:,} unseen images that set the intervals:"
    return [line], [[("", "RMSE", "interval width"), *rows[:_LABELS_SHOWN]]]


def _outputs(manifest: Manifest) -> str:
    labels = manifest.labels
    shape = manifest.regression.shape if manifest.regression else [len(labels)]
    shown = ", ".join(name.partition(",")[0] for name in labels[:_LABELS_SHOWN])
    more = ", …" if len(labels) > _LABELS_SHOWN else ""
    return f"{' × '.join(f'{length:,}' for length in shape)}: {shown}{more}"


def _precision(int8: Quantisation) -> str:
    text = f"int8, which changed {percent(int8.changed)} of {int8.images:,} best guesses"
    if (loss := int8.accuracy_loss) is None:
        return text
    return f"{text}, and accuracy by {-loss:+z.2%}"


def _classifier_settings(manifest: Manifest) -> list[tuple[str, str]]:
    fitting, sampling, gamma = manifest.fitting, manifest.sampling, manifest.thresholds.confidence
    layers = "the last layer" if fitting.layers == 1 else f"the last {fitting.layers} layers"
    return [
        ("Covariance", f"{fitting.covariance}, over {layers}, from {fitting.images:,} images"),
        (
            "Sampling",
            f"{sampling.samples} samples, prior precision {sampling.prior_precision:g}, "
            f"scale {sampling.scale:g}, temperature {sampling.temperature:g}",
        ),
        ("Ambiguous", f"confidence below {gamma:g}" if gamma else "never"),
    ]


def _threshold_figures(manifest: Manifest) -> Figures:
    calibration, thresholds = manifest.calibration, manifest.thresholds
    if not calibration:
        return [], []
    basis = "one from each group" if calibration.grouped else "taken to be independent"
    accuracy = f"{percent(calibration.accuracy)} right" if calibration.labelled else "no labels"
    if 0 < calibration.labelled < calibration.images:
        accuracy += f" of the {calibration.labelled:,} with labels"
    points = [
        (
            f"{point.threshold:g}",
            percent(point.flagged),
            percent(point.error),
            "in force" if point.threshold == thresholds.confidence else "",
        )
        for point in calibration.operating_points
    ]
    line = f"On {calibration.images:,} unseen images, {basis} ({accuracy}):"
    return [line], [[("threshold", "flagged", "error if accepted", ""), *points]]


def promises(manifest: Manifest) -> list[str]:
    """The rates that hold on images drawn as the calibration images were."""
    targets, rate = manifest.targets, manifest.thresholds.familiarity
    fell_back = targets.false_alarm_rate is None and rate > DEFAULT_FALSE_ALARM_RATE
    lines = [
        f"On average at most {percent(rate)} of familiar images are called unfamiliar"
        + (" (there were too few calibration images for 1%)." if fell_back else ".")
    ]
    if manifest.strays.calibration:
        lines.append(
            f"Strays stay flagged. With as many as the {manifest.strays.calibration:,} among the "
            f"calibration images, that rate is {percent(manifest.promised_false_alarms)}."
        )
    if manifest.regression:
        coverage = percent(manifest.regression.coverage)
        lines.append(f"On average each output's interval holds the truth {coverage} of the time.")
    bounds = {
        "accepted answers are wrong": manifest.calibration and manifest.calibration.error_bound,
        **{
            f"{name!r} images are accepted as another class": r
            for name, r in targets.max_miss.items()
        },
        "images are flagged": targets.max_flagged,
    }
    return lines + [
        f"With 95% confidence, at most {percent(bound)} of {event}."
        for event, bound in bounds.items()
        if bound
    ]


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.2%}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in rows
    )
    return "\n".join(printable(line.rstrip()) for line in lines)


def _input(source: Preprocessing) -> str:
    resized = f" from {source.resize}" if source.resize else ""
    if source.resize_box:
        resized = " from {} × {}".format(*source.resize_box)
    mean, std = (" ".join(f"{value:g}" for value in values) for values in (source.mean, source.std))
    return (
        f"{'two frames of ' * (source.frames - 1)}"
        f"{source.height} × {source.width} {source.colour}, {source.interpolation} "
        f"{source.fit}{resized}, pixels 0 to {255 * source.scale:g}, mean {mean}, std {std}"
        f"{', reduced decoding' * source.reduced_decoding}"
    )
