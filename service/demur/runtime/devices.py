"""Choose where torch computes, and move fitted records there."""

from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from demur.errors import DemurError
from demur.system.spelling import option

CPU = torch.device("cpu")

Record = TypeVar("Record")


def choose_device(name: str) -> torch.device:
    """Return the device that `auto`, `cpu`, `cuda` or `cuda:N` stands for.

    Raises:
        DemurError: There is no such device.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    chosen = "cuda:0" if name == "cuda" else name
    if chosen != "cpu" and chosen not in gpus:
        found = ", ".join(gpus) or "no CUDA GPU"
        raise DemurError(
            f"The device {name!r} is not available: torch {torch.__version__} finds {found}. "
            f"Use {option('device', 'cpu')} or {option('device', 'auto')}."
        )
    return torch.device(chosen)


def to_device(
    record: Record, device: torch.device, dtype: torch.dtype | None = torch.float32
) -> Record:
    """Return a record with all of its tensors on a device, and the real-valued ones in `dtype`.

    Args:
        record: A tensor, or dataclasses and lists of tensors to any depth.
        device: Where the tensors go.
        dtype: Bundles store some tensors in more or less precision than they are used in. None
            leaves each as it is.
    """
    moved: Any
    if isinstance(record, Tensor):
        moved = record.to(device, dtype if record.is_floating_point() else record.dtype)
    elif isinstance(record, list):
        moved = [to_device(item, device, dtype) for item in record]
    elif is_dataclass(record) and not isinstance(record, type):
        parts = {field.name: getattr(record, field.name) for field in fields(record)}
        moved_parts = {name: to_device(part, device, dtype) for name, part in parts.items()}
        moved = replace(record, **moved_parts)
    else:
        moved = record
    return moved  # type: ignore[no-any-return]
