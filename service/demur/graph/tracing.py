"""Follow the image through a graph, and look at the values that its tensors take."""

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, numpy_helper

from demur.graph.editing import probe
from demur.graph.inputs import fixed_batch_size, resized_batch
from demur.graph.wiring import inputs_of, producers_of


class TracedGraph:
    """A model's wiring, and its tensors' values for a trial batch.

    A signal is a tensor that carries the image, unlike a weight, a shape or a quantisation range.
    """

    def __init__(self, model: ModelProto, batch: NDArray[np.uint8]) -> None:
        self.producers = producers_of(model)
        self._model = model
        self._batch = resized_batch(batch, fixed_batch_size(model) or len(batch))
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._values: dict[str, NDArray[np.generic]] = {}

        self._signals = {model.graph.input[0].name}
        for node in model.graph.node:
            if node.op_type in ("Shape", "Size") or not self.signals(node):
                continue
            if node.op_type == "DynamicQuantizeLinear":
                # Its other outputs are the range that it measures, which only rescales the signal.
                self._signals.add(node.output[0])
            else:
                self._signals.update(node.output)

    def signals(self, node: NodeProto) -> list[str]:
        """Return the node's inputs that carry the image."""
        # Of its second input, CastLike reads only the type.
        inputs = node.input[:1] if node.op_type == "CastLike" else inputs_of(node)
        return [name for name in inputs if name in self._signals]

    def source(self, layer: NodeProto) -> str:
        """Return the tensor that a layer reads, before any dynamic quantisation."""
        (name,) = self.signals(layer)
        producer = self.producers.get(name)
        if producer is not None and producer.op_type == "DynamicQuantizeLinear":
            return str(producer.input[0])
        return name

    def value(self, name: str) -> NDArray[np.generic]:
        """Return the tensor's values for the trial batch."""
        if name not in self._values:
            if name in self._weights:
                values = numpy_helper.to_array(self._weights[name])
            else:
                (values,) = probe(self._model, [name], self._batch)
            self._values[name] = np.asarray(values)
        return self._values[name]

    def width(self, name: str) -> int:
        """Return the number of values that the tensor holds for each image."""
        return self.value(name).size // len(self._batch)

    def is_vector(self, name: str) -> bool:
        """Return whether the tensor has one row of numbers for each image."""
        values = self.value(name)
        if values.size == 0 or not np.issubdtype(values.dtype, np.number):
            return False
        width = self.width(name)
        return width == 1 or width in values.shape
