"""A regression that has been fitted, and is yet to be calibrated."""

from dataclasses import dataclass
from typing import Self

import torch

from demur.bundle.contents import RegressionBundle
from demur.bundle.manifest import Fitting
from demur.datasets.ledger import DataLedger
from demur.export.backbone.feature_graph import FeatureGraph
from demur.export.backbone.regression import RegressionNetwork
from demur.export.fitting.dropout import FittedDropout
from demur.export.fitting.errors import ErrorMeter
from demur.runtime.devices import to_device
from demur.runtime.mc_dropout import MCDropout
from demur.tasks.regression.network import DropoutNetwork
from demur.uncertainty.laplace.covariance import KroneckerCovariance


@dataclass(frozen=True)
class FittedRegressor:
    """A network, its dropout, and the covariance of its last layer."""

    network: RegressionNetwork
    columns: list[str]
    """The headings of the targets in tables."""
    dropout: FittedDropout
    last_layer: KroneckerCovariance | None
    """Calibration gives it each output's precision."""
    fitting: Fitting
    ledger: DataLedger

    @classmethod
    def of(cls, bundle: RegressionBundle) -> Self:
        """Return that part of a bundle."""
        regression = bundle.manifest.regression
        backbone = FeatureGraph.of(bundle)
        dropout = FittedDropout.of(bundle)
        assert dropout is not None
        return cls(
            network=RegressionNetwork(backbone, regression.shape, regression.prior_precision),
            columns=regression.columns,
            dropout=dropout,
            last_layer=bundle.state.last_layer,
            fitting=bundle.manifest.fitting,
            ledger=bundle.state.ledger,
        )

    @property
    def labels(self) -> list[str]:
        """The outputs' names: their columns if they have some, and otherwise their numbers."""
        outputs = self.network.shape[0]
        if len(self.columns) == outputs:
            return self.columns
        return [str(index) for index in range(outputs)]

    def meter(self, device: torch.device) -> ErrorMeter:
        """Load the network as it will be served."""
        backbone = self.network.backbone
        dropout = MCDropout(
            backbone.graph,
            self.dropout.graphs,
            backbone.layout,
            self.dropout.settings,
            centred=True,
            device=device,
        )
        network = DropoutNetwork(dropout, to_device(self.dropout.correction, device))
        return ErrorMeter(network, backbone.preprocessing, self.network.shape)
