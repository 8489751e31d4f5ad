"""A bundle in words."""

from demur.bundle import Bundle

_LABELS_SHOWN = 12


def describe(bundle: Bundle) -> str:
    """What a bundle holds and promises."""
    manifest, sampling = bundle.manifest, bundle.manifest.sampling
    source, labels = manifest.input, manifest.labels
    shown = ", ".join(labels[:_LABELS_SHOWN]) + (", …" if len(labels) > _LABELS_SHOWN else "")
    rows = {
        "Bundle": f"{bundle.name}, version {manifest.version}, written {manifest.created}",
        "Classes": f"{len(labels)}: {shown}",
        "Input": f"{source.height} × {source.width} {source.colour}, {source.fit}",
        "Covariance": f"{manifest.covariance.form}, from {manifest.covariance.images:,} images",
        "Sampling": f"{sampling.samples} samples, prior precision {sampling.prior_precision:g}, "
        f"scale {sampling.scale:g}, temperature {sampling.temperature:g}",
        "Ambiguous": f"confidence below {manifest.thresholds.confidence:g}",
    }
    if quality := manifest.quality:
        rows["Measured"] = (
            f"{quality.accuracy:.2%} right and {quality.flagged:.2%} flagged, "
            f"of {quality.images:,} unseen images"
        )
    return "\n".join(f"{title:<12}{text}" for title, text in rows.items())
