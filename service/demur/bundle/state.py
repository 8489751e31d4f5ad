"""The fitted state that every task has, and the keys of head.npz that hold it."""

from dataclasses import dataclass

from demur.bundle.manifest import Manifest
from demur.bundle.serialisation import ArrayReader, Arrays, Schema, Stored
from demur.datasets.ledger import DataLedger, Role
from demur.uncertainty.laplace.covariance import KroneckerCovariance
from demur.uncertainty.ood.detector import OODDetector
from demur.uncertainty.ood.gaussians import ClassGaussians
from demur.uncertainty.ood.score import OODScore
from demur.uncertainty.variances import NOISE_LEVELS, ADFCorrection

KRONECKER = Schema(
    KroneckerCovariance,
    moments=Stored("moments", "inputs inputs"),
    class_weights=Stored("class_weights", "outputs"),
    eigenvalues=Stored("eigenvalues", "rank_and_rest"),
    eigenvectors=Stored("eigenvectors", "inputs rank"),
)
_OOD_SCORE = Schema(
    OODScore,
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


@dataclass(frozen=True)
class State:
    """What was learnt from images. The tensors are on the CPU, in their stored precision."""

    detector: OODDetector
    ledger: DataLedger
    correction: ADFCorrection | None
    """Only a bundle with ADF has one."""

    def arrays(self) -> Arrays:
        """Return the contents of head.npz."""
        arrays = _OOD_SCORE.write(self.detector.score, "ood")
        arrays[_CALIBRATION_SCORES] = self.detector.calibration_scores
        for role, key in _LEDGER.items():
            arrays[key] = self.ledger.fingerprints(role)
        if self.correction is not None:
            arrays |= _CORRECTION.write(self.correction, "correction")
        return arrays


def reader_for(manifest: Manifest, arrays: Arrays) -> ArrayReader:
    """Return a reader that holds the arrays to the lengths that the manifest states."""
    layout = manifest.layout
    taps = 1 + len(layout.tap_widths)  # The thumbnail is the first.
    lengths = {
        "one": 1,
        "outputs": len(manifest.labels),
        "features": layout.feature_width,
        "inputs": layout.feature_width + 1,
        "taps": taps,
        "signals": 2 * taps + 2,
        "noise_levels": len(NOISE_LEVELS),
        "familiarity_scores": manifest.familiarity_scores,
    }
    return ArrayReader(arrays, lengths)


def read_common_state(manifest: Manifest, reader: ArrayReader) -> State:
    """Return the part of a bundle's state that every task has."""
    widths = reader.array("ood.gaussians.widths", "taps")
    score = _OOD_SCORE.read(reader.with_lengths(tap_values=int(widths.sum())), "ood")
    detector = OODDetector(score, reader.array(_CALIBRATION_SCORES, "familiarity_scores"))
    ledger = DataLedger({role: reader.array(key, key) for role, key in _LEDGER.items()})
    correction = None
    if manifest.dropout is not None and manifest.dropout.adf:
        correction = _CORRECTION.read(reader, "correction")
    return State(detector, ledger, correction)
