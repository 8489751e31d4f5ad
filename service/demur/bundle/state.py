"""The fitted state that every task has, and the keys of head.npz that hold it."""

from dataclasses import dataclass
from typing import Any

from demur.bundle.manifest import Flag, Manifest, ScoreKind
from demur.bundle.serialisation import ArrayReader, Arrays, Schema, Stored
from demur.datasets.ledger import DataLedger, Role
from demur.runtime.backbone import Layout
from demur.uncertainty.laplace.covariance import KroneckerCovariance
from demur.uncertainty.ood.detector import OODDetector, OODScore
from demur.uncertainty.ood.embedding import Embedding
from demur.uncertainty.ood.gaussians import ClassGaussians, GaussianScore
from demur.uncertainty.ood.kernel import KernelScore, Signals, StoredVectors
from demur.uncertainty.ood.pixels import PixelGaussian
from demur.uncertainty.variances import NOISE_LEVELS, ADFCorrection

KRONECKER = Schema(
    KroneckerCovariance,
    moments=Stored("moments", "inputs inputs"),
    class_weights=Stored("class_weights", "outputs"),
    eigenvalues=Stored("eigenvalues", "rank_and_rest"),
    eigenvectors=Stored("eigenvectors", "inputs rank"),
)
_KERNEL_SCORE = Schema(
    KernelScore,
    embedding=Schema(
        Embedding,
        widths=Stored("tap_widths", "embedded_taps"),
        shares=Stored("tap_shares", "embedded_taps"),
    ),
    signals=Schema(
        Signals,
        vectors=Schema(
            StoredVectors,
            familiar=Stored("familiar", "familiar embedding"),
            classes=Stored("classes", "familiar"),
            folds=Stored("folds", "familiar"),
            is_copy=Stored("is_copy", "familiar"),
            foreign=Stored("foreign", "foreign embedding"),
            stand_ins=Stored("stand_ins", "stand_ins embedding"),
        ),
        basis=Stored("basis", "embedding subspace"),
        directions=Stored("directions", "coordinates directions"),
        reach=Stored("reach", "familiar"),
        sharpness=Stored("sharpness", ""),
        coefficients=Stored("coefficients", "vectors clusters"),
        gaussian=Schema(
            PixelGaussian,
            whitening=Stored("whitening", "pixels pixels"),
            whitened_mean=Stored("whitened_mean", "pixels"),
        ),
    ),
    weights=Stored("weights", "three"),
    offsets=Stored("offsets", "three"),
    floors=Stored("floors", "three"),
    least_contrast=Stored("least_contrast", ""),
)
_GAUSSIAN_SCORE = Schema(
    GaussianScore,
    gaussians=Schema(
        ClassGaussians,
        widths=Stored("gaussians.widths", "taps"),
        centre=Stored("gaussians.centre", "tap_values"),
        spread=Stored("gaussians.spread", "tap_values"),
        projection=Stored("gaussians.projection", "tap_values projections"),
        offsets=Stored("gaussians.offsets", "taps one clusters"),
    ),
    stored=Stored("stored", "features stored_images"),
    energy_head=Stored("energy_head", "energy_logits inputs"),
    least_contrast=Stored("least_contrast", ""),
    mean=Stored("mean", "signals"),
    std=Stored("std", "signals"),
    weights=Stored("weights", "signals"),
    far_out=Stored("far_out", "taps"),
)
_SCORES: dict[ScoreKind, Schema[Any]] = {"kernel": _KERNEL_SCORE, "gaussians": _GAUSSIAN_SCORE}
_CORRECTION = Schema(
    ADFCorrection,
    slopes=Stored("slopes", "noise_levels"),
    offsets=Stored("offsets", "noise_levels outputs"),
)
_CALIBRATION_SCORES = "calibration_scores"
_LEDGER = {
    Role.FITTING: "used.fitting",
    Role.TUNING: "used.tuning",
    Role.CALIBRATION: "used.thresholds",
}
_FOREIGN_LEDGER = "used.foreign"
"""Only a bundle that was given foreign examples has this."""


@dataclass(frozen=True)
class State:
    """What was learnt from images. The tensors are on the CPU, in their stored precision."""

    detector: OODDetector
    ledger: DataLedger
    correction: ADFCorrection | None
    """Only a bundle with ADF has one."""

    def arrays(self) -> Arrays:
        """Return the contents of head.npz."""
        arrays = detector_arrays(self.detector)
        for role, key in _LEDGER.items():
            arrays[key] = self.ledger.fingerprints(role)
        foreign = self.ledger.fingerprints(Role.FOREIGN)
        if len(foreign) > 0:
            arrays[_FOREIGN_LEDGER] = foreign
        if self.correction is not None:
            arrays |= _CORRECTION.write(self.correction, "correction")
        return arrays


def kind_of(score: OODScore) -> ScoreKind:
    """Return the manifest's name for a score."""
    return "kernel" if isinstance(score, KernelScore) else "gaussians"


def detector_arrays(detector: OODDetector) -> Arrays:
    """Return the stored form of a familiarity test."""
    arrays = _SCORES[kind_of(detector.score)].write(detector.score, "ood")
    arrays[_CALIBRATION_SCORES] = detector.calibration_scores
    return arrays


def read_detector(flag: Flag, reader: ArrayReader) -> OODDetector:
    """Return the familiarity test that the manifest describes."""
    score = _read_score(flag.score, reader)
    reader = reader.with_lengths(familiarity_scores=flag.images)
    return OODDetector(score, reader.array(_CALIBRATION_SCORES, "familiarity_scores"))


def reader_for(layout: Layout, outputs: int, arrays: Arrays) -> ArrayReader:
    """Return a reader that holds one network's arrays to the lengths that the manifest states."""
    taps = 1 + len(layout.tap_widths)  # The thumbnail is the first.
    lengths = {
        "one": 1,
        "three": 3,
        "outputs": outputs,
        "features": layout.feature_width,
        "inputs": layout.feature_width + 1,
        "taps": taps,
        "signals": 2 * taps + 2,
        "noise_levels": len(NOISE_LEVELS),
    }
    return ArrayReader(arrays, lengths)


def read_common_state(manifest: Manifest, reader: ArrayReader) -> State:
    """Return the part of a bundle's state that every task has."""
    detector = read_detector(manifest.flag, reader)
    ledger = _read_ledger(reader)
    correction = None
    if manifest.dropout is not None and manifest.dropout.adf:
        correction = _CORRECTION.read(reader, "correction")
    return State(detector, ledger, correction)


def _read_ledger(reader: ArrayReader) -> DataLedger:
    used = {role: reader.array(key, key) for role, key in _LEDGER.items()}
    if reader.has(_FOREIGN_LEDGER):
        used[Role.FOREIGN] = reader.array(_FOREIGN_LEDGER, _FOREIGN_LEDGER)
    return DataLedger(used)


def _read_score(kind: ScoreKind, reader: ArrayReader) -> OODScore:
    """Read a score, some of whose axes are as long as the sum of others."""
    if kind == "gaussians":
        widths = reader.array("ood.gaussians.widths", "taps")
        return _GAUSSIAN_SCORE.read(reader.with_lengths(tap_values=int(widths.sum())), "ood")
    widths = reader.array("ood.tap_widths", "embedded_taps")
    reader = reader.with_lengths(embedding=int(widths.sum()))
    parts = ("familiar", "foreign", "stand_ins")
    vectors = sum(len(reader.array(f"ood.{part}", f"{part} embedding")) for part in parts)
    return _KERNEL_SCORE.read(reader.with_lengths(vectors=vectors), "ood")
