"""Make a graph compute in 8-bit integers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime.quantization import QuantType, quantize_static

from demur.errors import ModelError
from demur.graph.editing import replace_all
from demur.graph.inputs import PIXELS, network_input
from demur.graph.versions import OLDEST_FOR_INT8, at_least
from demur.runtime.session import Session

_OF_TRANSFORMERS = {"LayerNormalization", "Softmax"}
# A transformer's residual stream has a few huge values, which would leave no bits for the rest.
_WEIGHTED_LAYERS_ONLY: dict[str, Any] = {
    "op_types_to_quantize": ["Conv", "Gemm", "MatMul"],
    "extra_options": {
        "MatMulConstBOnly": True,
        "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
    },
}


class _Feed:
    def __init__(self, images: NDArray[np.uint8], size: int) -> None:
        self._batches = (
            np.resize(images[start : start + size], (size, *images.shape[1:]))
            for start in range(0, len(images), size)
        )

    def get_next(self) -> dict[str, NDArray[np.uint8]] | None:
        return next(({PIXELS: batch} for batch in self._batches), None)


def quantised(graph: bytes, images: NDArray[np.uint8]) -> bytes:
    """Each tensor's range is fixed from `images`. One found while serving would make an answer
    depend on its batch."""
    model = _prepared(onnx.load_from_string(graph))
    operators = {node.op_type for node in model.graph.node}
    if "DequantizeLinear" in operators:
        raise _unsuitable("it is quantised already")
    with TemporaryDirectory() as folder, _without_advice():
        try:
            quantize_static(
                model,
                path := Path(folder, "graph.onnx"),
                _Feed(images, network_input(model).batch or 1),
                per_channel=True,
                activation_type=QuantType.QUInt8,
                nodes_to_exclude=[n.name for n in model.graph.node if n.name.startswith("demur/")],
                **(_WEIGHTED_LAYERS_ONLY if operators & _OF_TRANSFORMERS else {}),
            )
            Session(result := path.read_bytes())
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise _unsuitable(error) from None
    weights = onnx.load_from_string(result).graph.initializer
    if not any(w.data_type == onnx.TensorProto.INT8 and len(w.dims) > 1 for w in weights):
        raise _unsuitable("no layer before the last has weights that can be")
    return result


def _prepared(model: onnx.ModelProto) -> onnx.ModelProto:
    """The quantiser tells nodes apart by name, and finds weights only among the initialisers."""
    model, kept = at_least(model, OLDEST_FOR_INT8), []
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"unnamed/{index}"
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            model.graph.initializer.append(node.attribute[0].t)
            model.graph.initializer[-1].name = node.output[0]
        else:
            kept.append(node)
    replace_all(model.graph.node, kept)
    return model


def _unsuitable(cause: object) -> ModelError:
    return ModelError(
        f"The network cannot be quantised ({cause}): give it in float32, or leave out --precision."
    )


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantiser writes tips to the root logger, which would set up the caller's logging."""
    root, silence = logging.getLogger(), logging.NullHandler()

    def is_grave(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    root.addHandler(silence)
    root.addFilter(is_grave)
    try:
        yield
    finally:
        root.removeFilter(is_grave)
        root.removeHandler(silence)
