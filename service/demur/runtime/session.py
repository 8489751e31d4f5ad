"""The interface of a loaded graph, and onnxruntime's implementation of it."""

import math
import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from demur.errors import DeviceError, ModelError
from demur.runtime.gpu_failures import raise_if_gpu_failed
from demur.system.hardware import usable_cores

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
_EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_LOG_FATAL_ONLY = 4  # Anything less grave reaches the caller as an exception.

Outputs = dict[str, NDArray[Any]]
"""A graph's outputs, by name."""


def cuda_provider_installed() -> bool:
    """Return whether this build of onnxruntime can use a GPU."""
    return CUDA_PROVIDER in onnxruntime.get_available_providers()


class BaseSession(ABC):
    """A loaded graph, whose inputs and outputs have the batch as their first axis."""

    provider: str
    """What runs it, in words."""
    output_names: list[str]
    fixed_batch: int | None
    """The only batch size that the graph takes, if it is not free."""

    def run(self, *inputs: NDArray[Any]) -> Outputs:
        """Run the graph on any number of rows, even if its batch size is fixed.

        Raises:
            ModelError: The graph fails on these inputs.
            DeviceError: The GPU fails.
        """
        if self.fixed_batch is not None and self.fixed_batch != len(inputs[0]):
            return self._run_in_parts(inputs, self.fixed_batch)
        return self._run_once(inputs)

    @abstractmethod
    def _run_once(self, inputs: tuple[NDArray[Any], ...]) -> Outputs:
        """Run the graph on a batch of a size that it takes."""

    def _run_in_parts(self, inputs: tuple[NDArray[Any], ...], size: int) -> Outputs:
        rows = len(inputs[0])
        count = math.ceil(rows / size)
        # np.resize fills the last part by repeating rows.
        parts = [np.resize(values, (count, size, *values.shape[1:])) for values in inputs]
        runs = [self._run_once(part) for part in zip(*parts, strict=True)]
        return {
            name: np.concatenate([np.atleast_1d(run[name]) for run in runs])[:rows]
            for name in self.output_names
        }


class Session(BaseSession):
    """A graph in onnxruntime.

    Args:
        graph: A serialised ONNX model.
        gpu: The index of the GPU to use, if this build of onnxruntime can use one.
        threads: How many threads one run may use. The default is every usable core.

    Raises:
        ModelError: onnxruntime cannot load the graph.
        DeviceError: It cannot use the GPU.
    """

    def __init__(self, graph: bytes, gpu: int | None = None, threads: int | None = None) -> None:
        if not cuda_provider_installed():
            gpu = None
        try:
            # Its fallback would move to the CPU by itself, and say so among a command's results.
            self._session = onnxruntime.InferenceSession(
                graph, _options(threads), _providers(gpu), enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise_if_gpu_failed(error)
            raise ModelError(f"onnxruntime cannot load the network: {error}") from error

        self.provider = str(self._session.get_providers()[0])
        if gpu is not None and self.provider != CUDA_PROVIDER:
            raise DeviceError("onnxruntime's CUDA provider did not start: check CUDA and cuDNN.")
        self._place = ("cpu", 0) if gpu is None else ("cuda", gpu)

        inputs = self._session.get_inputs()
        self._input_names = [source.name for source in inputs]
        self.output_names = [output.name for output in self._session.get_outputs()]
        batch, *self.row_shape = inputs[0].shape
        self.fixed_batch = batch if isinstance(batch, int) else None

    def run_on_device(self, images: NDArray[np.uint8]) -> dict[str, Tensor]:
        """Run a graph whose batch size is free, and leave the outputs where they were computed.

        Raises:
            ModelError: The graph fails on these images.
            DeviceError: The GPU fails.
        """
        (input_name,) = self._input_names
        binding = self._session.io_binding()
        try:
            binding.bind_cpu_input(input_name, images)
            for name in self.output_names:
                binding.bind_output(name, *self._place)
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()  # torch reads them on another stream.
        except Exception as error:
            raise _failure(error) from error
        tensors = map(from_dlpack, binding.get_outputs())
        return dict(zip(self.output_names, tensors, strict=True))

    def _run_once(self, inputs: tuple[NDArray[Any], ...]) -> Outputs:
        feed = dict(zip(self._input_names, inputs, strict=True))
        try:
            values = self._session.run(self.output_names, feed)
        except Exception as error:
            raise _failure(error) from error
        return dict(zip(self.output_names, values, strict=True))


def _options(threads: int | None) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = _LOG_FATAL_ONLY
    # Idle threads that spin would take the cores that decode images, or that other programs need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A graph can name files to take its weights from. Under this "folder" there are none.
    options.add_session_config_entry(_EXTERNAL_DATA_FOLDER, os.devnull)
    # Without VNNI, x86's quick int8 products overflow. With it, this would halve the speed.
    capabilities = torch.cpu.get_capabilities()
    if not (capabilities.get("avx_vnni") or capabilities.get("avx512_vnni")):
        options.add_session_config_entry("session.x64quantprecision", "1")
    return options


def _providers(gpu: int | None) -> list[Any]:
    if gpu is None:
        return [CPU_PROVIDER]
    # TF32 would move logits far enough to change verdicts.
    settings = {"device_id": gpu, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
    return [(CUDA_PROVIDER, settings), CPU_PROVIDER]


def _failure(cause: Exception) -> ModelError:
    raise_if_gpu_failed(cause)
    return ModelError(f"onnxruntime cannot run the network: {cause}", "network_failed")
