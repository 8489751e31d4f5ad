"""Load people's own weights into a network, strictly and without running the file's code."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from demur.errors import ModelError
from demur.export.sources.downloads import check_weights, cut_off_error

# A Lightning module keeps its loss, and so any class weights, beside its layers.
_LOSS_PREFIXES = ("criterion.", "loss.", "loss_fn.")
_MOST_MISMATCHES_SHOWN = 3
_MOST_CHARACTERS_SHOWN = 600

StateDict = dict[str, Tensor]


class _Placeholder:
    """A stand-in for whatever else a training script pickled beside the weights."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def load_weights(network: nn.Module, path: Path) -> None:
    """Load a checkpoint into a network, whose last layer takes the file's number of classes.

    Raises:
        ModelError: The file holds no weights that are safe to read, or several sets of them, or
            they do not fit the network.
    """
    state = matching_state(read_tensors(path), network, path)
    _resize_heads(network, state)
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        mismatches = [line.strip() for line in str(error).splitlines()[1:]]
        raise misfit_error(path, " ".join(mismatches[:_MOST_MISMATCHES_SHOWN])) from error


def read_tensors(path: Path) -> StateDict:
    """Return every tensor in a checkpoint, or raise a ModelError if none can be read safely."""
    tensors = dict(_named_tensors(_read_checkpoint(path)))
    if not tensors:
        raise _no_weights_error(path)
    return tensors


def matching_state(tensors: StateDict, network: nn.Module, path: Path) -> StateDict:
    """Return the tensors that match the network best, without the prefix that they share.

    Checkpoints and wrappers put the weights under a prefix, such as `state_dict.model.`.

    Raises:
        ModelError: The file at `path`, which the tensors are from, holds several such sets.
    """
    wanted = network.state_dict().keys()
    matches = Counter(
        prefix for key in tensors for prefix in _prefixes(key) if key[len(prefix) :] in wanted
    )
    most = max(matches.values(), default=0)
    best = [prefix for prefix, count in matches.items() if count == most] or [""]
    if len(best) > 1 and _holds_same_keys(tensors, best):
        raise ModelError(
            f"{path} holds several sets of weights, under {' and '.join(best)}: save the one to "
            "serve in a file of its own."
        )
    state = _under_prefix(tensors, best[0])
    return {key: tensor for key, tensor in state.items() if not key.startswith(_LOSS_PREFIXES)}


def misfit_error(path: Path, details: str) -> ModelError:
    """Return the error for weights that are another network's."""
    return ModelError(
        f"The weights in {path} do not fit the network. {details[:_MOST_CHARACTERS_SHOWN]} "
        "If you changed its layers, build it in a function and give that as module:callable."
    )


def pickled_classes(path: Path) -> list[str]:
    """Return the names in a torch.save file that loading weights alone would refuse."""
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (ValueError, RuntimeError, OSError):  # It is not such a file.
        return []


def _read_checkpoint(path: Path) -> Any:
    check_weights(path)
    if path.is_dir():
        raise ModelError(f"{path} is a folder: name the weights file in it.")
    if not path.is_file():
        raise ModelError(f"The weights file {path} does not exist.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        placeholders: list[Any] = []
        for name in pickled_classes(path):
            placeholder = type(name, (_Placeholder,), {})
            placeholders.append((placeholder, name))
        with torch.serialization.safe_globals(placeholders):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        # The format from before zip files has no index that would have shown this.
        if isinstance(error, EOFError) or "unexpected EOF" in str(error):
            raise cut_off_error(path) from error
        # Unpickling raises many types. Their text is left out, as it advises trusting the file.
        raise _no_weights_error(path) from error


def _named_tensors(value: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in nested mappings, with the dotted path that leads to it."""
    if isinstance(value, Tensor):
        yield prefix.removesuffix("."), value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _named_tensors(inner, f"{prefix}{key}.")


def _prefixes(key: str) -> list[str]:
    """Return "", "a." and "a.b." for the key "a.b.c"."""
    return ["", *(key[: dot.end()] for dot in re.finditer(r"\.", key))]


def _holds_same_keys(tensors: StateDict, prefixes: list[str]) -> bool:
    """Return whether the prefixes hold copies of one network. The empty one holds all others."""
    key_sets = {frozenset(_under_prefix(tensors, prefix)) for prefix in prefixes if prefix}
    return len(key_sets) == 1


def _under_prefix(tensors: StateDict, prefix: str) -> StateDict:
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }


def _resize_heads(network: nn.Module, state: StateDict) -> None:
    """Give each layer the number of outputs that it has in the checkpoint.

    A hidden layer of another width would not fit the next one, so only heads get through.
    """
    for layer_name, layer in network.named_modules():
        if not isinstance(layer, nn.Linear | nn.Conv2d):
            continue
        for name, parameter in list(layer.named_parameters(recurse=False)):
            key = f"{layer_name}.{name}" if layer_name else name
            saved = state.get(key, parameter)
            if saved.shape[1:] == parameter.shape[1:]:
                setattr(layer, name, nn.Parameter(parameter.new_empty(saved.shape)))


def _no_weights_error(path: Path) -> ModelError:
    return ModelError(
        f"{path} holds no weights that can be read without running code. If it is a whole "
        "pickled model, or has other objects in it, save the weights alone: "
        "torch.save(model.state_dict(), path)."
    )
