"""Load people's own weights into a network, strictly and without running the file's code."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from demur.errors import ModelError

_NAMED = 3


class _Inert:
    """Stands in for whatever else a training script pickled beside the weights."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def pickled_classes(path: Path) -> list[str]:
    """The names in a torch.save file that loading weights alone would refuse."""
    with suppress(ValueError, RuntimeError, OSError):  # It is not such a file.
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return []


def load_weights(network: nn.Module, path: Path) -> None:
    """The last layer takes the number of classes that the file has."""
    state = _matching_state(dict(_tensors(_read(path))), network, path)
    # A Lightning module keeps its loss, and so any class weights, beside its layers.
    state = {
        k: x for k, x in state.items() if not k.startswith(("criterion.", "loss.", "loss_fn."))
    }
    _resize_heads(network, state)
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        faults = [line.strip() for line in str(error).splitlines()[1:]]
        raise ModelError(
            f"The weights in {path} do not fit the network. {' '.join(faults[:_NAMED])[:600]} "
            "If you changed its layers, build it in a function and give that as module:callable."
        ) from None


def _read(path: Path) -> Any:
    if not path.is_file():
        raise ModelError(f"The weights file {path} does not exist.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        stand_ins: list[Any] = [(type(name, (_Inert,), {}), name) for name in pickled_classes(path)]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # Unpickling raises many types, and torch's advice is to trust the file.
        raise _not_weights(path) from None


def _tensors(value: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield prefix.removesuffix("."), value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _tensors(inner, f"{prefix}{key}.")


def _matching_state(found: dict[str, Tensor], network: nn.Module, path: Path) -> dict[str, Tensor]:
    """Checkpoints and wrappers put the weights under a prefix, such as `state_dict.model.`."""
    if not found:
        raise _not_weights(path)
    wanted = set(network.state_dict())
    first = next(iter(network.state_dict()), "")
    prefixes = [key.removesuffix(first) for key in found if f".{key}".endswith(f".{first}")]
    states = {
        prefix: {key.removeprefix(prefix): x for key, x in found.items() if key.startswith(prefix)}
        for prefix in prefixes or [""]
    }
    whole = [prefix for prefix, state in states.items() if wanted <= state.keys()]
    if len(whole) > 1:
        raise ModelError(
            f"{path} holds several sets of weights, under {' and '.join(whole)}: save the one "
            "to serve in a file of its own."
        )
    return max(states.values(), key=lambda state: len(wanted & state.keys()))


def _resize_heads(network: nn.Module, state: dict[str, Tensor]) -> None:
    """A hidden layer of another width would not fit the next one, so only heads get through."""
    for name, layer in network.named_modules():
        if not isinstance(layer, nn.Linear | nn.Conv2d):
            continue
        for part, own in list(layer.named_parameters(recurse=False)):
            saved = state.get(f"{name}.{part}".lstrip("."), own)
            if saved.shape[1:] == own.shape[1:]:
                setattr(layer, part, nn.Parameter(own.new_empty(saved.shape)))


def _not_weights(path: Path) -> ModelError:
    return ModelError(
        f"{path} holds no weights that can be read without running code. If it is a whole "
        "pickled model, or has other objects in it, save the weights alone: "
        "torch.save(model.state_dict(), path)."
    )
