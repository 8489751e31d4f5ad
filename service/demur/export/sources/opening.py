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
from demur.export.sources.checkpoints import load_weights, pickled_classes
from demur.export.sources.onnx_models import open_onnx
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
    if isinstance(model, nn.Module):
        source = Source(model)
    else:
        source = _open_reference(str(model), pretrained=weights is None)
    if weights is None:
        return source

    if not isinstance(source.network, nn.Module):
        raise ModelError(f"{model} holds its own weights: leave out {option('weights')}.")
    load_weights(source.network, Path(weights))
    return replace(source, retrained=True)


def _open_reference(reference: str, pretrained: bool) -> Source:
    hub, colon, name = reference.partition(":")
    if colon and hub in _HUBS:
        return _HUBS[hub](name, pretrained)
    path = Path(reference)
    if path.exists():
        return _open_file(path)
    if colon:
        return Source(_build_module(reference))
    raise ModelError(f"The model {reference} does not exist.")


def _open_file(path: Path) -> Source:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return open_onnx(path)
    if suffix == ".pt2":
        return Source(_load_program(path))
    raise ModelError(_conversion_advice(path))


def _load_program(path: Path) -> torch.export.ExportedProgram:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.export.load(path)
    except Exception as error:
        raise ModelError(f"{path} was not written by torch.export.save: {error}") from error


def _conversion_advice(path: Path) -> str:
    """Return what to do with a model in a form that cannot be opened."""
    if path.is_dir():
        return f"{path} is a folder: name the library that saved it, as in hf:{path} or timm:{path}"
    if path.suffix.lower() in (".keras", ".h5"):
        script = (
            f"import keras; m = keras.saving.load_model({str(path)!r}); "
            "m(keras.ops.zeros((1, *m.input_shape[1:]))); "  # It must have run once.
            f"m.export({str(path.with_suffix('.onnx'))!r}, format='onnx')"
        )
        return (
            f'Convert the Keras model to ONNX first, with tf2onnx installed: python -c "{script}"'
        )
    if any(name.startswith("ultralytics.") for name in pickled_classes(path)):
        return f"Convert the YOLO model to ONNX first: yolo export model={path} format=onnx"
    return (
        f"{path} is neither an .onnx nor a .pt2 file. For PyTorch weights, name the network: "
        f"demur export timm:NAME, torchvision:NAME or module:callable --weights {path}"
    )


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
        raise ModelError(f"{reference} gave a {type(network).__name__}, not a torch.nn.Module.")
    return network
