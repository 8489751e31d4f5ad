"""A classifier's part of a bundle's description."""

from demur.bundle.classification import Calibration, ClassifierManifest, FirstStage, Quantisation
from demur.system.text import percent
from demur.tasks.summary import Summary, Table


def summarise(manifest: ClassifierManifest) -> Summary:
    """Say how a classifier answers, what it promises, and what each threshold would give."""
    return Summary(
        outputs_title="Classes",
        output_shape=[len(manifest.labels)],
        settings=_settings(manifest),
        promises=_promises(manifest),
        caption=_caption(manifest.calibration),
        figures=_operating_points(manifest),
    )


def _settings(manifest: ClassifierManifest) -> list[tuple[str, str]]:
    fitting = manifest.fitting
    layers = "the last layer" if fitting.layers == 1 else f"the last {fitting.layers} layers"
    rows = [("Covariance", f"{fitting.covariance}, over {layers}, from {fitting.images:,} images")]
    if manifest.quantisation is not None:
        rows.append(("Precision", _precision(manifest.quantisation)))

    if manifest.first_stage is not None:
        rows.append(("Cascade", _cascade(manifest.first_stage)))

    sampling = manifest.sampling
    tuned = (
        f"prior precision {sampling.prior_precision:g}, scale {sampling.scale:g}, "
        f"temperature {sampling.temperature:g}"
    )
    rows.append(("Sampling", f"{sampling.samples} samples, {tuned}"))
    gamma = manifest.thresholds.confidence
    rows.append(("Ambiguous", f"confidence below {gamma:g}" if gamma else "never"))
    return rows


def _cascade(stage: FirstStage) -> str:
    thresholds = stage.passing_on
    return (
        f"a small network passes on {stage.passed_on:.0%} of images: those with a confidence below "
        f"{thresholds.confidence:g} or a familiarity of {thresholds.familiarity:.3g} or less"
    )


def _precision(int8: Quantisation) -> str:
    text = f"int8, which changed {percent(int8.changed)} of {int8.images:,} best guesses"
    if int8.changed_flags is not None:
        text += f", {percent(int8.changed_flags)} of the flags"
    if int8.accuracy_loss is None:
        return text
    return f"{text}, and accuracy by {-int8.accuracy_loss:+z.2%}"


def _promises(manifest: ClassifierManifest) -> list[str]:
    bounds = [(manifest.calibration.error_bound, "accepted answers are wrong")]
    for name, rate in manifest.targets.max_miss.items():
        bounds.append((rate, f"{name!r} images are accepted as another class"))
    bounds.append((manifest.targets.max_flagged, "images are flagged"))
    return [
        f"With 95% confidence, at most {percent(bound)} of {event}."
        for bound, event in bounds
        if bound
    ]


def _caption(calibration: Calibration) -> str:
    basis = "one from each group" if calibration.grouped else "taken to be independent"
    accuracy = f"{percent(calibration.accuracy)} right" if calibration.labelled else "no labels"
    if 0 < calibration.labelled < calibration.images:
        accuracy += f" of the {calibration.labelled:,} with labels"
    images = "unseen images"
    if calibration.kind == "cross-fitted":
        images = "images, each answered by a head that was fitted without it"
    return f"On {calibration.images:,} {images}, {basis} ({accuracy}):"


def _operating_points(manifest: ClassifierManifest) -> Table:
    rows: Table = [("threshold", "flagged", "error if accepted", "")]
    for point in manifest.calibration.operating_points:
        remark = "in force" if point.threshold == manifest.thresholds.confidence else ""
        rows.append((f"{point.threshold:g}", percent(point.flagged), percent(point.error), remark))
    return rows
