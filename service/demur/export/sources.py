"""Open a network in whichever form it is kept."""

import importlib
import pickle
import sys
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import nn

from demur.errors import ModelError
from demur.export.hubs import from_hugging_face, from_timm

_HUBS = {"timm": from_timm, "hf": from_hugging_face}

Model = str | PathLike[str] | nn.Module
Network = onnx.ModelProto | torch.export.ExportedProgram | nn.Module


@dataclass(frozen=True)
class Source:
    network: Network
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """The fields of `Preprocessing` that the network's author states."""
    names: list[str] | None = None


def open_model(model: Model, weights: str | PathLike[str] | None = None) -> Source:
    if isinstance(model, nn.Module):
        source = Source(model)
    else:
        hub, _, name = str(model).partition(":")
        source = Source(*_HUBS[hub](name)) if hub in _HUBS else Source(_open(str(model)))
    if weights is not None:
        if not isinstance(source.network, nn.Module):
            raise ModelError(f"{model} holds its own weights: leave out --weights.")
        _load_weights(source.network, Path(weights))
    return source


def _open(model: str) -> Network:
    path = Path(model)
    if ":" in model and not path.exists():
        return _call(model)
    if not path.exists():
        raise ModelError(f"The model {model} does not exist.")
    if path.suffix.lower() == ".onnx":
        try:
            return onnx.load(path)
        except (OSError, DecodeError, onnx.checker.ValidationError) as error:
            raise ModelError(f"{path} is not a readable ONNX file: {error}") from None
    if path.suffix.lower() == ".pt2":
        try:
            return torch.export.load(path)
        except Exception as error:
            raise ModelError(f"{path} was not written by torch.export.save: {error}") from None
    raise ModelError(
        f"{model} is neither an .onnx nor a .pt2 file. For PyTorch weights, name the code that "
        f"builds the network: demur export module:callable --weights {model}"
    )


def _call(reference: str) -> nn.Module:
    """Build a network from `module:callable`, looking in the working folder first."""
    module, _, name = reference.rpartition(":")
    sys.path.insert(0, working_folder := str(Path.cwd()))
    try:
        factory = getattr(
            importlib.import_module(module.removesuffix(".py").replace("/", ".")), name
        )
        network = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise ModelError(f"Cannot build {reference}: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(working_folder)
    if not isinstance(network, nn.Module):
        raise ModelError(f"{reference} gave a {type(network).__name__}, not a torch.nn.Module.")
    return network


def _load_weights(network: nn.Module, path: Path) -> None:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise ModelError(
            f"{path} is not a file of weights alone: save torch.save(model.state_dict(), path)."
        ) from None
    try:
        network.load_state_dict(state)
    except (RuntimeError, TypeError) as error:
        raise ModelError(f"The weights in {path} do not fit the network. {error}") from None
