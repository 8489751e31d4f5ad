"""Make a graph compute in 8-bit integers."""

import logging
from collections import defaultdict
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
from demur.graph.editing import replace_all, sort_nodes
from demur.graph.inputs import PIXELS, network_input, resized_batch
from demur.graph.rounding import (
    Layer,
    channel_scales,
    is_added,
    measure_layers,
    product_error,
    rescale_products,
    round_convolution,
)
from demur.graph.versions import OLDEST_FOR_INT8, with_opset_at_least
from demur.graph.wiring import varying_tensors
from demur.runtime.session import Session
from demur.system.spelling import option

_TRANSFORMER_OPERATORS = frozenset({"LayerNormalization", "Softmax"})
# A transformer's residual stream has a few huge values, which would leave no bits for the rest.
_WEIGHTED_LAYERS_ONLY: dict[str, Any] = {
    "op_types_to_quantize": ["Conv", "Gemm", "MatMul"],
    "extra_options": {"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
}
_MEASURED_IMAGES = 32
_MAX_PRODUCT_ERROR = 0.03
"""A transformer's product that 8 bits would move by more stays in float32."""


class _CalibrationReader:
    """Hands images to onnxruntime's quantiser, one full batch at a time."""

    def __init__(self, images: NDArray[np.uint8], batch_size: int) -> None:
        self._remaining = images
        self._batch_size = batch_size

    def get_next(self) -> dict[str, NDArray[np.uint8]] | None:
        if len(self._remaining) == 0:
            return None
        batch = self._remaining[: self._batch_size]
        self._remaining = self._remaining[self._batch_size :]
        return {PIXELS: resized_batch(batch, self._batch_size)}


def quantised(graph: bytes, images: NDArray[np.uint8]) -> bytes:
    """Return the graph in int8, with each tensor's range fixed from `images`.

    A range that was found while serving would make an answer depend on its batch.

    Raises:
        ModelError: If the graph is quantised already, or cannot be.
    """
    model = with_opset_at_least(onnx.load_from_string(graph), OLDEST_FOR_INT8)
    _prepare_for_quantiser(model)
    if any(node.op_type == "DequantizeLinear" for node in model.graph.node):
        raise _cannot_quantise("it is quantised already")

    with TemporaryDirectory() as folder, _without_advice():
        path = Path(folder, "graph.onnx")
        try:
            _write_quantised(model, images, path)
            result = path.read_bytes()
            Session(result)  # The quantiser can write a graph that the runtime refuses.
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise _cannot_quantise(str(error)) from error

    if not _has_int8_weights(onnx.load_from_string(result)):
        raise _cannot_quantise("no layer before the last has weights that can be")
    return result


def _prepare_for_quantiser(model: onnx.ModelProto) -> None:
    """Name every node, and turn constants into initialisers, in place.

    The quantiser tells nodes apart by name, and finds weights only among the initialisers.
    """
    kept = []
    for index, node in enumerate(model.graph.node):
        if not node.name:
            node.name = f"unnamed/{index}"
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            model.graph.initializer.append(node.attribute[0].t)
            model.graph.initializer[-1].name = node.output[0]
        else:
            kept.append(node)
    replace_all(model.graph.node, kept)


def _write_quantised(model: onnx.ModelProto, images: NDArray[np.uint8], path: Path) -> None:
    is_transformer = any(node.op_type in _TRANSFORMER_OPERATORS for node in model.graph.node)
    measured = images[:_MEASURED_IMAGES]
    in_float = []
    convolutions = measure_layers(model, "Conv", measured)
    if is_transformer and convolutions:
        # The first one embeds the patches. That is little work, and all else rests on it.
        in_float.append(convolutions.pop(0).node.name)
    for layer in convolutions:
        round_convolution(model, layer)
    if is_transformer:
        in_float += _attention_products(model)
        in_float += _balance_products(model, measured)
    in_float += [node.name for node in model.graph.node if is_added(node)]

    restrictions = _WEIGHTED_LAYERS_ONLY if is_transformer else {}
    quantize_static(
        model,
        path,
        _CalibrationReader(images, batch_size=network_input(model).batch or 1),
        per_channel=True,
        activation_type=QuantType.QUInt8,
        nodes_to_exclude=in_float,
        **restrictions,
    )


def _attention_products(model: onnx.ModelProto) -> list[str]:
    """Name the products without weights. Most of attention's shares would round to zero."""
    varying = varying_tensors(model)
    products = [node for node in model.graph.node if node.op_type == "MatMul"]
    return [node.name for node in products if node.input[1] in varying]


def _balance_products(model: onnx.ModelProto, images: NDArray[np.uint8]) -> list[str]:
    """Even out the channels that each product reads, and name the products that it cannot help."""
    readers: dict[str, list[Layer]] = defaultdict(list)
    for layer in measure_layers(model, "MatMul", images):
        if len(layer.weights.dims) == 2:
            readers[layer.node.input[0]].append(layer)

    sensitive = []
    for layers in readers.values():
        scales = channel_scales(layers)
        if max(product_error(layer, scales) for layer in layers) > _MAX_PRODUCT_ERROR:
            sensitive += [layer.node.name for layer in layers]
        else:
            rescale_products(model, layers, scales)
    sort_nodes(model)
    return sensitive


def _has_int8_weights(model: onnx.ModelProto) -> bool:
    # Zero points are int8 too, but they have at most one axis.
    return any(
        tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1
        for tensor in model.graph.initializer
    )


def _cannot_quantise(cause: str) -> ModelError:
    return ModelError(
        f"The network cannot be quantised ({cause}): give it in float32, "
        f"or leave out {option('precision')}."
    )


@contextmanager
def _without_advice() -> Iterator[None]:
    """Silence the quantiser's tips to the root logger, which would set up the caller's logging."""
    root = logging.getLogger()
    null_handler = logging.NullHandler()

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    root.addHandler(null_handler)
    root.addFilter(is_error)
    try:
        yield
    finally:
        root.removeFilter(is_error)
        root.removeHandler(null_handler)
