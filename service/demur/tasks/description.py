"""A bundle in words."""

from demur.bundle.contents import AnyBundle
from demur.bundle.manifest import DEFAULT_FALSE_ALARM_RATE, Manifest
from demur.images.preprocessing import Preprocessing
from demur.runtime.mc_dropout import DropoutSettings
from demur.system.text import percent, printable, table
from demur.tasks.registry import TASKS
from demur.tasks.summary import LABELS_SHOWN, Summary

_WEAK_BELOW = 0.9


def describe(bundle: AnyBundle) -> str:
    """Return what a bundle holds and promises, as `demur inspect` prints it.

    Args:
        bundle: What `read_bundle` or `export_bundle` returns.
    """
    manifest = bundle.manifest
    summary = summarise(manifest)
    rows = [
        ("Bundle", f"{bundle.name}, version {manifest.version}, written {manifest.created}"),
        (summary.outputs_title, _outputs(manifest.labels, summary.output_shape)),
        ("Input", _input(manifest.input)),
        *summary.settings,
        ("Unfamiliar", f"familiarity of {manifest.thresholds.familiarity:.3g} or less"),
    ]
    rows += [("", sentence) for sentence in self_test(manifest)]
    if manifest.dropout is not None:
        rows.append(("Dropout", _dropout(manifest.dropout)))
    first_promise, *other_promises = promises(manifest)
    rows.append(("Promises", first_promise))
    rows += [("", promise) for promise in other_promises]

    lines = [printable(f"{title:<12}{text}") for title, text in rows]
    return "\n".join([*lines, "", summary.caption, table(summary.figures)])


def summarise(manifest: Manifest) -> Summary:
    """Return the task's own part of the description."""
    return TASKS[manifest.task].summarise(manifest)


def promises(manifest: Manifest) -> list[str]:
    """Return a sentence for each rate that holds on images drawn as the calibration images were."""
    rate = manifest.thresholds.familiarity
    false_alarms = f"On average at most {percent(rate)} of familiar images are called unfamiliar"
    if manifest.targets.false_alarm_rate is None and rate > DEFAULT_FALSE_ALARM_RATE:
        false_alarms += " (there were too few images for a sound 1%)"
    if manifest.flag.kind == "cross-fitted":
        false_alarms += ", by cross-fitting"
    sentences = [f"{false_alarms}."]
    if manifest.strays.calibration:
        sentences.append(
            f"Strays stay flagged. With as many as the {manifest.strays.calibration:,} among the "
            f"calibration images, that rate is {percent(manifest.promised_false_alarms)}."
        )
    return sentences + summarise(manifest).promises


def self_test(manifest: Manifest) -> list[str]:
    """Say how many foreign images the flag caught in export's own test, and what would help."""
    flag = manifest.flag
    trials = {"generated pictures": flag.generated, "foreign examples": flag.foreign}
    results = {name: caught for name, caught in trials.items() if caught is not None}
    false_alarms = percent(manifest.thresholds.familiarity)
    sentences = [
        f"At {false_alarms} false alarms it caught {caught.share:.0%} of {caught.images:,} "
        f"{name} that it was not fitted on."
        for name, caught in results.items()
    ]
    if any(caught.share < _WEAK_BELOW for caught in results.values()):
        remedies = "more images, a larger network or a higher false-alarm rate"
        if flag.foreign is None:
            remedies = f"examples of foreign images, {remedies}"
        sentences.append(f"That is a weak flag. It would gain from {remedies}.")
    return sentences


def _outputs(labels: list[str], shape: list[int]) -> str:
    size = " × ".join(f"{length:,}" for length in shape)
    # ImageNet's labels go on, after a comma, with other names for the same thing.
    names = [label.partition(",")[0] for label in labels[:LABELS_SHOWN]]
    if len(labels) > LABELS_SHOWN:
        names.append("…")
    return f"{size}: {', '.join(names)}"


def _dropout(settings: DropoutSettings) -> str:
    text = f"rate {settings.rate:g}, in {settings.layers} layers, {settings.passes} passes"
    return f"{text}, with ADF" if settings.adf else text


def _input(preprocessing: Preprocessing) -> str:
    picture = f"{preprocessing.height} × {preprocessing.width} {preprocessing.colour}"
    if preprocessing.frames == 2:
        picture = f"two frames of {picture}"
    fit = f"{preprocessing.interpolation} {preprocessing.fit}"
    if preprocessing.resize_box:
        height, width = preprocessing.resize_box
        fit += f" from {height} × {width}"
    elif preprocessing.resize:
        fit += f" from {preprocessing.resize}"

    parts = [
        picture,
        fit,
        f"pixels 0 to {255 * preprocessing.scale:g}",
        "mean " + " ".join(f"{value:g}" for value in preprocessing.mean),
        "std " + " ".join(f"{value:g}" for value in preprocessing.std),
    ]
    if preprocessing.reduced_decoding:
        parts.append("reduced decoding")
    return ", ".join(parts)
