"""Let a graph take pixels of another size than its network's."""

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto
from PIL import Image

from demur.graph.editing import Nodes, copied, replace_all
from demur.graph.inputs import PIXELS

_RESIZED = "demur/resized_pixels"


def with_resized_pixels(model: ModelProto, shape: tuple[int, int, int]) -> ModelProto:
    """Return a copy whose pixels have this height, width and channels, and are resized in it."""
    result = copied(model)
    for node in result.graph.node:
        node.input[:] = [_RESIZED if name == PIXELS else name for name in node.input]

    height, width, _ = shape
    _, rows, columns, _ = result.graph.input[0].type.tensor_type.shape.dim
    down = _resampling(height, rows.dim_value)
    across = _resampling(width, columns.dim_value).T
    rows.dim_value = height
    columns.dim_value = width

    # Two products, since runtimes disagree on what ONNX's own Resize computes.
    nodes = Nodes("resizing")
    tensor = nodes.add("Transpose", PIXELS, perm=[0, 3, 1, 2])
    tensor = nodes.add("Cast", tensor, to=TensorProto.FLOAT)
    tensor = nodes.add("MatMul", tensor, nodes.constant(across, np.float32))
    tensor = nodes.add("MatMul", nodes.constant(down, np.float32), tensor)
    # The cast rounds down. A little under a half keeps the commonest averages off the edge.
    tensor = nodes.add("Add", tensor, nodes.constant(0.499, np.float32))
    tensor = nodes.add("Cast", tensor, to=TensorProto.UINT8)
    nodes.add("Transpose", tensor, perm=[0, 2, 3, 1], output=_RESIZED)
    replace_all(result.graph.node, [*nodes.made, *result.graph.node])
    return result


def _resampling(length: int, resized: int) -> NDArray[np.float32]:
    """Return Pillow's bilinear weights along one side, [resized, length]."""
    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    return np.asarray(identity.resize((length, resized), Image.Resampling.BILINEAR))
