"""Classify an image, and say when not to trust the answer."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from demur.bundle.store import read_bundle as read_bundle
    from demur.client import AsyncClient as AsyncClient
    from demur.client import Client as Client
    from demur.errors import DemurError as DemurError
    from demur.evaluation.evaluate import evaluate_bundle as evaluate_bundle
    from demur.export.commands import calibrate_bundle as calibrate_bundle
    from demur.export.commands import export_bundle as export_bundle
    from demur.export.commands import update_bundle as update_bundle
    from demur.predictor import fuse as fuse
    from demur.predictor import load as load
    from demur.server.process.supervisor import serve as serve
    from demur.tasks.description import describe as describe
    from demur.uncertainty.laplace.recursion import update_covariance as update_covariance

__version__ = "0.2.0.dev0"

# Unless this is set before it loads, onnxruntime reports on its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Each name is imported on first use, because torch takes seconds to load.
_HOMES = {
    "AsyncClient": "client",
    "Client": "client",
    "DemurError": "errors",
    "calibrate_bundle": "export.commands",
    "describe": "tasks.description",
    "evaluate_bundle": "evaluation.evaluate",
    "export_bundle": "export.commands",
    "fuse": "predictor",
    "load": "predictor",
    "read_bundle": "bundle.store",
    "serve": "server.process.supervisor",
    "update_bundle": "export.commands",
    "update_covariance": "uncertainty.laplace.recursion",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'demur' has no attribute {name!r}")
    return getattr(import_module(f"demur.{_HOMES[name]}"), name)
