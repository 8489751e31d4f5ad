"""Run a graph in OpenVINO, which computes in bfloat16 on the CPUs that have it."""

import sys
import threading
from functools import cache
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from demur.errors import DemurError, ModelError
from demur.runtime.session import BaseSession, Outputs
from demur.system.hardware import usable_cores
from demur.system.spelling import option

_CONVERTER = "openvino.tools.ovc"


class OpenVINOSession(BaseSession):
    """A graph that OpenVINO has compiled for this CPU.

    Attributes:
        tolerance: How far rounding may take its outputs from float32's, as a share of their length.

    Args:
        graph: A serialised ONNX model, which onnxruntime has accepted.
        threads: How many threads one run may use. The default is every usable core.

    Raises:
        DemurError: OpenVINO is not installed, or cannot compile the graph.
    """

    def __init__(self, graph: bytes, threads: int | None = None) -> None:
        core = _core()
        has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if has_bfloat16 else "f32",
            "INFERENCE_NUM_THREADS": threads or usable_cores(),
            # Every worker would pin its threads to the same first cores.
            "ENABLE_CPU_PINNING": False,
        }
        try:
            self._model = core.compile_model(core.read_model(graph), "CPU", settings)
        except RuntimeError as error:
            raise ModelError(
                f"OpenVINO cannot load the network: leave out {option('runtime')}. {error}"
            ) from error

        self.provider = f"OpenVINO ({'bfloat16' if has_bfloat16 else 'float32'})"
        # Rounding to bfloat16 moves a layer's values by a few hundredths of their length.
        self.tolerance = 0.1 if has_bfloat16 else 0.01
        self.output_names = [name for output in self._model.outputs for name in output.names]
        batch = self._model.input(0).partial_shape[0]
        self.fixed_batch = batch.get_length() if batch.is_static else None
        self._per_thread = threading.local()

    def _run_once(self, inputs: tuple[NDArray[Any], ...]) -> Outputs:
        # A request holds its run's buffers, so no two threads can share one.
        if not hasattr(self._per_thread, "request"):
            self._per_thread.request = self._model.create_infer_request()
        try:
            values = self._per_thread.request.infer(inputs)
        except RuntimeError as error:
            message = f"OpenVINO cannot run the network: {error}"
            raise ModelError(message, "network_failed") from error
        return {name: values[name] for name in self.output_names}


@cache
def _core() -> Any:
    """Import OpenVINO without its model converter, which reports each import to Intel."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"].Core()
    # None makes an import fail, and OpenVINO does without the converter then.
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return import_module("openvino").Core()
    except ImportError as error:
        raise DemurError(
            f"{option('runtime', 'openvino')} needs demur's `openvino` extra: pip install openvino"
        ) from error
    finally:
        del sys.modules[_CONVERTER]
