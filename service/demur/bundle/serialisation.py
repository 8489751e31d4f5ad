"""Tensors, and dataclasses of them, as the named arrays of head.npz."""

from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from demur.bundle.manifest import Fitting
from demur.bundle.store import Arrays
from demur.uncertainty.laplace.covariance import COVARIANCES, Covariance
from demur.uncertainty.laplace.posterior import InnerCovariance, Posterior

Part = TypeVar("Part")


def to_arrays(name: str, part: Any) -> Arrays:
    if not is_dataclass(part):
        return {name: part.cpu().numpy()}
    inside = (
        to_arrays(f"{name}.{field.name}", getattr(part, field.name)) for field in fields(part)
    )
    return {key: array for arrays in inside for key, array in arrays.items()}


def from_arrays(
    kind: type[Part],
    name: str,
    arrays: Arrays,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> Part:
    if not is_dataclass(kind):
        return torch.from_numpy(arrays[name]).to(device, dtype)  # type: ignore[return-value]
    kinds: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    return kind(
        **{n: from_arrays(k, f"{name}.{n}", arrays, device, dtype) for n, k in kinds.items()}
    )


def optional(kind: type[Part], name: str, arrays: Arrays, device: torch.device) -> Part | None:
    stored = any(key.startswith(f"{name}.") for key in arrays)
    return from_arrays(kind, name, arrays, device) if stored else None


def weight_names(layers: int) -> list[str]:
    """From the last layer back."""
    return ["weights", *(f"inner{depth}.weights" for depth in range(1, layers))]


def covariance_kinds(fitting: Fitting) -> dict[str, type[Covariance | InnerCovariance]]:
    """Each covariance in a bundle, by its name there, in the order of `posterior.statistics`."""
    inner = {f"inner{depth}": InnerCovariance for depth in range(1, fitting.layers)}
    return {**{form: COVARIANCES[form] for form in fitting.forms}, **inner}


def load_posteriors(fitting: Fitting, arrays: Arrays, device: torch.device) -> list[Posterior]:
    """One for each of `fitting.forms`."""
    weights = [from_arrays(Tensor, name, arrays, device) for name in weight_names(fitting.layers)]
    parts: list[Any] = [
        from_arrays(kind, name, arrays, device) for name, kind in covariance_kinds(fitting).items()
    ]
    count = len(fitting.forms)
    return [Posterior(weights, last, parts[count:]) for last in parts[:count]]
