"""Run a graph in onnxruntime. Serving needs nothing else from this package."""

import os
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray

from demur.errors import ModelError
from demur.system.hardware import usable_cores

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
_EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_LOG_FATAL_ONLY = 4  # Anything less grave reaches the caller as an exception.

Outputs = list[NDArray[np.float32]]


def cuda_provider_installed() -> bool:
    return CUDA_PROVIDER in onnxruntime.get_available_providers()


class Session:
    """A graph whose inputs have the batch as their first axis."""

    def __init__(self, graph: bytes, gpu: int | None = None, threads: int | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or usable_cores()
        options.log_severity_level = _LOG_FATAL_ONLY
        # Idle threads that spin would take the cores that decode images.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # A graph can name files to take its weights from. Under this "folder" there are none.
        options.add_session_config_entry(_EXTERNAL_DATA_FOLDER, os.devnull)
        # Without VNNI, x86's quick int8 products overflow. With it, this would halve the speed.
        if not any(map(torch.cpu.get_capabilities().get, ("avx_vnni", "avx512_vnni"))):
            options.add_session_config_entry("session.x64quantprecision", "1")
        providers: list[Any] = [CPU_PROVIDER]
        if gpu is not None and cuda_provider_installed():
            # TF32 would move logits far enough to change verdicts.
            settings = {"device_id": gpu, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
            providers.insert(0, (CUDA_PROVIDER, settings))
        try:
            self._session = onnxruntime.InferenceSession(graph, options, providers)
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise ModelError(f"onnxruntime cannot load the network: {error}") from None
        self._session.disable_fallback()
        inputs = self._session.get_inputs()
        self._inputs = [source.name for source in inputs]
        self._outputs = [output.name for output in self._session.get_outputs()]
        self.provider = str(self._session.get_providers()[0])
        self._place = ("cuda", gpu) if self.provider == CUDA_PROVIDER else ("cpu", 0)
        self.fixed_batch = inputs[0].shape[0] if isinstance(inputs[0].shape[0], int) else None

    def run_on_device(self, images: NDArray[np.uint8]) -> list[onnxruntime.OrtValue]:
        """The outputs stay where they were computed, to be read by DLPack. The batch size must be
        free."""
        binding = self._session.io_binding()
        try:
            binding.bind_cpu_input(self._inputs[0], images)
            for name in self._outputs:
                binding.bind_output(name, *self._place)
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()  # torch reads them on another stream.
        except Exception as error:
            raise _failed(error) from None
        return list(binding.get_outputs())

    def run(self, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        size, rows = self.fixed_batch, len(inputs[0])
        if size is None or size == rows:
            feed = dict(zip(self._inputs, inputs, strict=True))
            try:
                return list(self._session.run(self._outputs, feed))
            except Exception as error:
                raise _failed(error) from None
        # np.resize fills the last part by repeating rows.
        parts = (np.resize(x, (-(-rows // size), size, *x.shape[1:])) for x in inputs)
        results = zip(*map(self.run, *parts), strict=True)
        return [np.concatenate([np.atleast_1d(x) for x in result])[:rows] for result in results]


def _failed(cause: Exception) -> ModelError:
    return ModelError(f"onnxruntime cannot run the network: {cause}", "network_failed")
