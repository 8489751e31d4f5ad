"""A classifier that has been fitted, and is yet to be tuned and calibrated."""

from dataclasses import dataclass
from typing import Self

from demur.bundle.classification import CovarianceFitting, Quantisation
from demur.bundle.contents import ClassifierBundle
from demur.datasets.labels import Classes
from demur.datasets.ledger import DataLedger
from demur.export.backbone.feature_graph import FeatureGraph
from demur.export.fitting.dropout import FittedDropout
from demur.uncertainty.laplace.posterior import Posterior
from demur.uncertainty.ood.score import OODScore


@dataclass(frozen=True)
class FittedClassifier:
    """All of a classifier that `calibrate` leaves as it is."""

    backbone: FeatureGraph
    classes: Classes
    posterior: Posterior
    fitting: CovarianceFitting
    ood_score: OODScore
    fitting_strays: int
    ledger: DataLedger
    dropout: FittedDropout | None = None
    quantisation: Quantisation | None = None

    @classmethod
    def of(cls, bundle: ClassifierBundle) -> Self:
        """Return the fitted part of a bundle."""
        manifest = bundle.manifest
        return cls(
            backbone=FeatureGraph.of(bundle),
            classes=manifest.classes,
            posterior=bundle.state.posterior,
            fitting=manifest.fitting,
            ood_score=bundle.state.detector.score,
            fitting_strays=manifest.strays.fitting,
            ledger=bundle.state.ledger,
            dropout=FittedDropout.of(bundle),
            quantisation=manifest.quantisation,
        )
