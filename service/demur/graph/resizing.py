"""Let a graph take pixels of another size than its network's."""

import numpy as np
from onnx import ModelProto, TensorProto

from demur.graph.editing import Nodes, copied, replace_all
from demur.graph.inputs import PIXELS
from demur.graph.versions import OLDEST_WITH_ANTIALIASING, with_opset_at_least

_RESIZED = "demur/resized_pixels"


def with_resized_pixels(model: ModelProto, shape: tuple[int, int, int]) -> ModelProto:
    """Return a copy whose pixels have this height, width and channels, and are resized in it."""
    result = copied(with_opset_at_least(model, OLDEST_WITH_ANTIALIASING))
    for node in result.graph.node:
        node.input[:] = [_RESIZED if name == PIXELS else name for name in node.input]

    _, *axes = result.graph.input[0].type.tensor_type.shape.dim
    own_height, own_width, _ = (axis.dim_value for axis in axes)
    for axis, length in zip(axes, shape, strict=True):
        axis.dim_value = length

    nodes = Nodes("resizing")
    tensor = nodes.add("Transpose", PIXELS, perm=[0, 3, 1, 2])
    tensor = nodes.add("Cast", tensor, to=TensorProto.FLOAT)
    size = nodes.constant([own_height, own_width], np.int64)
    tensor = nodes.add("Resize", tensor, "", "", size, axes=[2, 3], mode="linear", antialias=1)
    tensor = nodes.add("Cast", nodes.add("Round", tensor), to=TensorProto.UINT8)
    nodes.add("Transpose", tensor, perm=[0, 2, 3, 1], output=_RESIZED)
    replace_all(result.graph.node, [*nodes.made, *result.graph.node])
    return result
