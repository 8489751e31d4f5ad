"""Choose what computes: the device, the number of threads, and the runtime of the network."""

from dataclasses import dataclass
from typing import get_args

import torch

from demur.errors import DemurError
from demur.runtime.devices import CPU, choose_device
from demur.schema import RuntimeName
from demur.system.spelling import option


@dataclass(frozen=True)
class Engine:
    """Where and how a bundle's graphs run."""

    device: torch.device = CPU
    """Where the sampling runs, and the network too if its runtime can."""
    threads: int | None = None
    """How many threads one run of the network may use. None is every usable core."""
    runtime: RuntimeName = "onnxruntime"


DEFAULT_ENGINE = Engine()


def choose_engine(
    device: str = "auto", threads: int | None = None, runtime: RuntimeName = "onnxruntime"
) -> Engine:
    """Return the engine that a user's options stand for.

    Raises:
        DemurError: The device is not available, or does not go with the runtime.
    """
    runtimes = get_args(RuntimeName)
    if runtime not in runtimes:
        raise DemurError(f"{option('runtime')} is one of {runtimes}, not {runtime!r}.")
    if runtime == "onnxruntime":
        return Engine(choose_device(device), threads, runtime)
    if device not in ("auto", "cpu"):
        raise DemurError(
            f"{option('runtime', runtime)} is for CPUs, not for {option('device', device)}."
        )
    return Engine(CPU, threads, runtime)
