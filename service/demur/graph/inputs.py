"""Give any network the same input: a batch of uint8 pixels, [batch, height, width, channels]."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from demur.errors import ModelError
from demur.graph.editing import Nodes, attributes_of, copied, replace_all

PIXELS, _GAIN, _OFFSET = "demur/pixels", "demur/gain", "demur/offset"


@dataclass(frozen=True)
class NetworkInput:
    """What the network declares about its input. None stands for a free or unknown length."""

    name: str
    element_type: int
    layout: Literal["nchw", "nhwc", "nhw", "flat"]
    batch: int | None
    channels: int | None
    size: tuple[int, int] | None


def network_input(model: ModelProto) -> NetworkInput:
    inputs = _true_inputs(model)
    if len(inputs) != 1:
        raise ModelError(
            f"The network must have one input, the image; it has {[i.name for i in inputs]}."
        )
    name, declared = inputs[0].name, inputs[0].type.tensor_type
    lengths = [axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim]
    layout: Literal["nchw", "nhwc", "nhw", "flat"]
    channels: int | None
    match lengths:
        case [_, (1 | 3) as channels, height, width]:
            layout = "nchw"
        case [_, height, width, (1 | 3) as channels]:
            layout = "nhwc"
        case [_, (2 | 6) as channels, height, width]:  # Two frames.
            layout = "nchw"
        case [_, height, width, (2 | 6) as channels]:
            layout = "nhwc"
        case [_, None, height, width]:
            layout, channels = "nchw", None
        case [_, height, width]:
            layout, channels = "nhw", 1
        case [_, int(length)]:
            layout = "flat"
            channels = next((c for c in (1, 3) if math.sqrt(length / c).is_integer()), None)
            height = width = channels and math.isqrt(length // channels)
        case _:
            raise ModelError(
                f"The input {name!r} is shaped {lengths}, which is not a batch of grey or "
                "three-channel images. Export the network with a batch axis first."
            )
    size = (height, width) if height and width else None
    return NetworkInput(name, declared.elem_type, layout, lengths[0], channels, size)


def with_frames_stacked(model: ModelProto) -> ModelProto:
    """A network that takes two frames as two inputs, made to take them as one."""
    inputs = _true_inputs(model)
    shapes = [[axis.dim_value or None for axis in i.type.tensor_type.shape.dim] for i in inputs]
    if len(inputs) != 2 or shapes[0] != shapes[1] or len(shape := shapes[0]) != 4:
        return model
    axis = 3 if shape[3] in (1, 3) and shape[1] not in (1, 3) else 1
    shape[axis] = 2 * (shape[axis] or 3)
    both = helper.make_tensor_value_info(
        "demur/frames", inputs[0].type.tensor_type.elem_type, shape
    )
    split = helper.make_node(
        "Split", [both.name], [i.name for i in inputs], axis=axis, num_outputs=2
    )
    result = copied(model)
    replace_all(result.graph.node, [split, *model.graph.node])
    replace_all(result.graph.input, [both])
    return result


def with_pixel_input(
    model: ModelProto,
    shape: tuple[int, int, int],
    gain: ArrayLike,
    offset: ArrayLike,
    swap_red_and_blue: bool,
) -> ModelProto:
    """Feed the network pixel × gain + offset, with one gain and offset or one per channel."""
    source, nodes = network_input(model), Nodes("input")
    tensor = PIXELS
    if swap_red_and_blue:
        order = np.arange(shape[2]).reshape(-1, 3)[:, ::-1].ravel()
        tensor = nodes.add("Gather", tensor, nodes.constant(order, np.int64), axis=3)
    per_channel: tuple[int, ...] = (-1,)
    if source.layout != "nhwc":
        tensor, per_channel = nodes.add("Transpose", tensor, perm=[0, 3, 1, 2]), (-1, 1, 1)
    tensor = nodes.add("Cast", tensor, to=TensorProto.FLOAT)
    for operator, name, values in (("Mul", _GAIN, gain), ("Add", _OFFSET, offset)):
        constant = nodes.constant(np.reshape(values, per_channel), np.float32, name)
        tensor = nodes.add(operator, tensor, constant)
    if source.layout == "flat":
        tensor = nodes.add("Flatten", tensor)
    elif source.layout == "nhw":
        tensor = nodes.add("Reshape", tensor, nodes.constant([-1, *shape[:2]], np.int64))
    nodes.add("Cast", tensor, to=source.element_type, output=source.name)

    result = copied(model)
    # Before version 4, weights had to be listed as inputs too.
    result.ir_version = max(model.ir_version, 4)
    replace_all(result.graph.node, [*nodes.made, *model.graph.node])
    replace_all(result.graph.input, [_pixels(source.batch, shape)])
    return result


def with_scaling(model: ModelProto, gain: ArrayLike, offset: ArrayLike) -> ModelProto:
    """Change, in place, the gain and offset that `with_pixel_input` gave a model."""
    for node in model.graph.node:
        if (values := {_GAIN: gain, _OFFSET: offset}.get(node.output[0])) is not None:
            constant = node.attribute[0].t
            shaped = np.reshape(values, [-1, *constant.dims[1:]]).astype(np.float32)
            constant.CopyFrom(numpy_helper.from_array(shaped))
    return model


def with_free_batch(model: ModelProto) -> ModelProto:
    """Undo a fixed batch size. This is a guess about the reshapes: check the result."""
    batch, *shape = (axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim)
    result, nodes = copied(model), Nodes("batch")
    constants = {tensor.name: tensor for tensor in model.graph.initializer} | {
        node.output[0]: attributes_of(node).get("value")
        for node in model.graph.node
        if node.op_type == "Constant"
    }
    for node in result.graph.node:
        if node.op_type == "Reshape" and (target := constants.get(node.input[-1])):
            lengths = numpy_helper.to_array(target).tolist()
            if lengths[:1] == [batch]:
                # Reshape infers one length from -1, and copies any number from 0.
                free = 0 if -1 in lengths else -1
                node.input[1] = nodes.constant([free, *lengths[1:]], np.int64)
                del node.attribute[:]
    replace_all(result.graph.node, [*nodes.made, *result.graph.node])
    replace_all(result.graph.input, [_pixels(None, tuple(shape))])
    return result


def quantises_dynamically(model: ModelProto) -> bool:
    """Such a network rounds by the range of a whole batch, so one image would sway another."""
    return any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node)


def with_batches_of_one(model: ModelProto) -> ModelProto:
    result = copied(model)
    result.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    return result


def with_float_pixels(model: ModelProto) -> ModelProto:
    """For noise that is neither rounded nor clipped."""
    result = copied(model)
    result.graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT
    for node in result.graph.node:
        if node.op_type == "Cast" and node.name.startswith("demur/input/"):
            (kind,) = node.attribute
            kind.i = TensorProto.FLOAT if kind.i == TensorProto.UINT8 else kind.i
    return result


def _true_inputs(model: ModelProto) -> list[ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [source for source in model.graph.input if source.name not in weights]


def _pixels(batch: int | None, shape: tuple[int, ...]) -> ValueInfoProto:
    return helper.make_tensor_value_info(PIXELS, TensorProto.UINT8, [batch or "batch", *shape])
