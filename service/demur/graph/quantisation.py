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
from demur.graph.inputs import PIXELS, network_input
from demur.graph.versions import OLDEST_FOR_INT8, at_least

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
            np.resize(images[start:], (size, *images.shape[1:]))
            for start in range(0, len(images), size)
        )

    def get_next(self) -> dict[str, NDArray[np.uint8]] | None:
        return next(({PIXELS: batch} for batch in self._batches), None)


def quantised(graph: bytes, images: NDArray[np.uint8]) -> bytes:
    """Each tensor's range is fixed from `images`. One found while serving would make an answer
    depend on its batch."""
    model = at_least(onnx.load_from_string(graph), OLDEST_FOR_INT8)
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"unnamed/{index}"
    transformer = any(node.op_type in _OF_TRANSFORMERS for node in model.graph.node)
    with TemporaryDirectory() as folder, _without_advice():
        try:
            quantize_static(
                model,
                path := Path(folder, "graph.onnx"),
                _Feed(images, network_input(model).batch or 1),
                per_channel=True,
                activation_type=QuantType.QUInt8,
                nodes_to_exclude=[n.name for n in model.graph.node if n.name.startswith("demur/")],
                **(_WEIGHTED_LAYERS_ONLY if transformer else {}),
            )
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise ModelError(
                f"The network cannot be quantised ({error}): leave out --precision."
            ) from None
        return path.read_bytes()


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
