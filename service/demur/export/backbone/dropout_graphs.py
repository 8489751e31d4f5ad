"""The graphs for MC dropout and ADF, as additions to a feature graph."""

import logging
from dataclasses import dataclass, fields, replace
from typing import Any, Self, get_args

import numpy as np
import onnx

from demur.bundle.manifest import Dropout, Task
from demur.bundle.store import ADF, DROPOUT, Bundle
from demur.errors import DemurError
from demur.export.backbone.splitting import HEAD_INPUT, SplitNetwork, check_equal
from demur.graph.adf.conversion import with_moments
from demur.graph.dropout import with_dropout
from demur.graph.editing import probe
from demur.graph.inputs import network_input
from demur.runtime.session import Session

log = logging.getLogger("demur")


@dataclass(frozen=True)
class DropoutConfig:
    adf: bool = False
    dropout: bool = False
    dropout_rate: float | None = None
    dropout_layers: int | None = None

    @classmethod
    def taken_from(cls, options: dict[str, Any], task: Task) -> Self | None:
        """None where the bundle is to have no passes. Regression always has them."""
        if task not in get_args(Task):
            raise DemurError(f"--task is one of {get_args(Task)}, not {task!r}.")
        wanted = cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})
        if not 0 <= (wanted.dropout_rate or 0) < 1:
            raise DemurError("--dropout-rate is a share from 0 to below 1.")
        if wanted.dropout_layers is not None and wanted.dropout_layers < 1:
            raise DemurError("--dropout-layers must be at least 1.")
        if task == "regression" and not wanted.dropout:
            return replace(wanted, adf=True)
        return None if wanted == cls() else wanted


@dataclass(frozen=True)
class DropoutGraphs:
    wanted: DropoutConfig
    settings: Dropout
    graphs: dict[str, bytes]

    @classmethod
    def build(cls, extractor: SplitNetwork, target: str, wanted: DropoutConfig) -> Self:
        """With no dropout and no noise, each graph is shown to give what `target` holds."""
        log.info("Adding MC dropout%s to the network", " and ADF" * wanted.adf)
        model = onnx.load_from_string(extractor.graph)
        fixed = network_input(model).batch
        shape = fixed or 2, *extractor.preprocessing.shape
        images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        dropout = with_dropout(
            model, target, images[0], wanted.dropout_layers, target == HEAD_INPUT
        )
        passes = 1 if fixed else 3
        inputs = images, np.ones((passes * len(images), dropout.channels), np.float32)
        (expected,) = probe(model, [target], images)
        expected = np.concatenate([expected] * passes)
        graphs = {DROPOUT: dropout.addition.SerializeToString()}
        found = Session(extractor.graph + graphs[DROPOUT]).run(*inputs)[-1]
        check_equal(found, expected, "its form with several passes")
        if wanted.adf:
            graphs[ADF] = with_moments(model, dropout.addition, *inputs).SerializeToString()
            silence = np.zeros(len(images), np.float32)
            found = Session(extractor.graph + graphs[ADF]).run(*inputs, silence)[-2]
            check_equal(found, expected, "its ADF form")
        settings = Dropout(
            adf=wanted.adf,
            layers=dropout.layers,
            channels=dropout.channels,
            largest=dropout.largest,
        )
        return cls(wanted, settings, graphs)

    def added_to(self, draft: Bundle) -> Bundle:
        manifest = draft.manifest.model_copy(update={"dropout": self.settings})
        return replace(draft, manifest=manifest, additions=self.graphs)
