"""Choose where torch computes, and move fitted records there."""

import logging
import warnings
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from onnxruntime.datasets import get_example
from torch import Tensor

from demur.errors import DemurError
from demur.runtime.session import Session, cuda_provider_installed
from demur.system.spelling import option

CPU = torch.device("cpu")

Record = TypeVar("Record")

log = logging.getLogger("demur")


def choose_device(name: str) -> torch.device:
    """Return the device that `auto`, `cpu`, `cuda` or `cuda:N` stands for.

    A GPU is tried first. If it does not work, `auto` says why and stands for the CPU.

    Raises:
        DemurError: There is no such device, or it does not work.
    """
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    gpu = _find_gpu("cuda:0" if name in ("auto", "cuda") else name, name)
    try:
        _try_gpu(gpu)
    except (RuntimeError, DemurError) as error:
        cause = str(error).strip().splitlines()[0]
        fault = f"The installed torch and onnxruntime cannot use {gpu} ({cause})"
        if name != "auto":
            raise DemurError(f"{fault}. Use {option('device', 'cpu')}.") from error
        log.warning("%s, so everything runs on the CPU.", fault)
        return CPU
    if not cuda_provider_installed():
        log.warning("The network runs on the CPU: install onnxruntime-gpu to move it.")
    return gpu


def _find_gpu(wanted: str, name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if wanted not in gpus:
        found = ", ".join(gpus) or "no CUDA GPU"
        raise DemurError(
            f"The device {name!r} is not available: torch {torch.__version__} finds {found}. "
            f"Use {option('device', 'cpu')} or {option('device', 'auto')}."
        )
    return torch.device(wanted)


def _try_gpu(gpu: torch.device) -> None:
    """Run a little of each library. One can see a GPU that it has no kernels for."""
    with warnings.catch_warnings(action="ignore"):  # The error that follows says the same.
        ones = torch.ones(1, 1, 3, 3, device=gpu)
        torch.conv2d(ones @ ones, ones).cpu()
    if cuda_provider_installed():
        graph = Path(get_example("mul_1.onnx")).read_bytes()
        Session(graph, gpu.index).run(np.ones((3, 2), np.float32))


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
