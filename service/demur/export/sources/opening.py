"""Open a network by its file, its name on a hub, or the function that builds it."""

import importlib
import sys
import warnings
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from demur.errors import ModelError
from demur.export.sources.checkpoints import load_weights
from demur.export.sources.downloads import check_whole
from demur.export.sources.onnx_models import open_onnx
from demur.export.sources.other_formats import conversion_advice
from demur.export.sources.source import Source
from demur.export.sources.timm_models import open_timm
from demur.export.sources.torchvision_models import open_torchvision
from demur.export.sources.transformers_models import open_transformers
from demur.system.spelling import option

_HUBS = {"timm": open_timm, "torchvision": open_torchvision, "hf": open_transformers}

Model = str | PathLike[str] | nn.Module


def open_model(model: Model, weights: str | PathLike[str] | None = None) -> Source:
    """Open a network, with whatever its author states about its classes and preprocessing.

    Args:
        model: A PyTorch module, an .onnx or .pt2 file, `timm:NAME`, `torchvision:NAME`,
            `hf:NAME`, or `module:callable`.
        weights: A checkpoint to load into a PyTorch module, in place of any published weights.

    Raises:
        ModelError: The network cannot be opened, or the weights cannot be loaded into it.
    """
    checkpoint = None if weights is None else Path(weights)
    hub, colon, name = str(model).partition(":")
    if colon and hub in _HUBS:
        source = _HUBS[hub](name, checkpoint)
    else:
        source = Source(model) if isinstance(model, nn.Module) else _open_reference(str(model))
        if checkpoint is not None:
            if not isinstance(source.network, nn.Module):
                raise ModelError(f"{model} holds its own weights: leave out {option('weights')}.")
            load_weights(source.network, checkpoint)
    return replace(source, retrained=checkpoint is not None)


def _open_reference(reference: str) -> Source:
    path = Path(reference)
    check_whole(path)
    if path.exists():
        return _open_file(path)
    if ":" in reference:
        return Source(_build_module(reference))
    raise ModelError(f"The model {reference} does not exist.")


def _open_file(path: Path) -> Source:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return open_onnx(path)
    if suffix == ".pt2":
        return Source(_load_program(path))
    raise ModelError(conversion_advice(path))


def _load_program(path: Path) -> torch.export.ExportedProgram:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.export.load(path)
    except Exception as error:
        raise ModelError(
            f"torch.export.load cannot read {path} ({error}). Save it with torch.export.save, in "
            f"torch {torch.__version__}."
        ) from error


def _build_module(reference: str) -> nn.Module:
    """Build a network from `module:callable` or `file.py:callable`."""
    module_name, _, attribute = reference.rpartition(":")
    folder = Path()
    file = Path(module_name)
    if file.suffix == ".py":
        folder = file.parent
        module_name = file.stem

    # The user's folder is searched before the installed packages.
    search_path = str(folder.resolve())
    sys.path.insert(0, search_path)
    try:
        factory = getattr(importlib.import_module(module_name), attribute)
        network = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise ModelError(f"Cannot build {reference}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(search_path)

    if not isinstance(network, nn.Module):
        raise ModelError(
            f"{reference} gave a {type(network).__name__}, not a torch.nn.Module. Name a function "
            "that returns the network alone."
        )
    return network
