"""Give any network the same input: a batch of uint8 pixels, [batch, height, width, channels]."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from demur.errors import ModelError
from demur.graph.editing import Nodes, copied, replace_all
from demur.graph.versions import IR_VERSION_WITHOUT_WEIGHT_INPUTS
from demur.graph.wiring import constant_tensors

PIXELS = "demur/pixels"
_FRAMES = "demur/frames"
_GAIN = "demur/gain"
_OFFSET = "demur/offset"

_IMAGE_CHANNELS = (1, 3)
_FRAME_PAIR_CHANNELS = (2, 6)

Layout = Literal["nchw", "nhwc", "nhw", "flat"]


@dataclass(frozen=True)
class NetworkInput:
    """What the network declares about its input. None stands for a free or unknown length."""

    name: str
    element_type: int
    layout: Layout
    batch: int | None
    channels: int | None
    size: tuple[int, int] | None


class _ImageAxes(NamedTuple):
    """The meaning of an input's axes after the batch."""

    layout: Layout
    channels: int | None
    height: int | None
    width: int | None


def network_input(model: ModelProto) -> NetworkInput:
    """Describe the model's input from its declared shape.

    Raises:
        ModelError: If the model has more inputs than one, or its input is no batch of images.
    """
    inputs = _inputs_without_weights(model)
    if len(inputs) != 1:
        names = [source.name for source in inputs]
        raise ModelError(
            f"The network must have one input, the image; it has {names}. Export the part that "
            "reads only the image."
        )
    (source,) = inputs

    lengths = [length if length > 0 else None for length in _declared_lengths(source)]
    axes = _image_axes(lengths[1:])
    if axes is None:
        raise ModelError(
            f"The input {source.name!r} is shaped {lengths}, which is not a batch of grey or "
            "three-channel images. Export the network with a batch axis first."
        )
    return NetworkInput(
        name=source.name,
        element_type=source.type.tensor_type.elem_type,
        layout=axes.layout,
        batch=lengths[0],
        channels=axes.channels,
        size=(axes.height, axes.width) if axes.height and axes.width else None,
    )


def _image_axes(lengths: list[int | None]) -> _ImageAxes | None:
    """Tell the layout from one image's lengths, or return None if they fit no layout."""
    match lengths:
        case [first, second, third]:
            channels_first = _ImageAxes("nchw", channels=first, height=second, width=third)
            channels_last = _ImageAxes("nhwc", channels=third, height=first, width=second)
            for usual_channels in (_IMAGE_CHANNELS, _FRAME_PAIR_CHANNELS):
                if first in usual_channels:
                    return channels_first
                if third in usual_channels:
                    return channels_last
            return channels_first if first is None else None
        case [height, width]:
            return _ImageAxes("nhw", channels=1, height=height, width=width)
        case [int(length)]:
            return _flat_axes(length)
    return None


def _flat_axes(length: int) -> _ImageAxes:
    """Take a flattened image for a square one, if its length allows that."""
    for channels in _IMAGE_CHANNELS:
        side = math.isqrt(length // channels)
        if channels * side**2 == length:
            return _ImageAxes("flat", channels, height=side, width=side)
    return _ImageAxes("flat", channels=None, height=None, width=None)


def fixed_batch_size(model: ModelProto) -> int | None:
    """Return the batch size that the model insists on, or None if it takes any."""
    return _declared_lengths(model.graph.input[0])[0] or None


def resized_batch(images: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """Return the first `size` images, repeating them if there are too few."""
    return np.resize(images, (size, *images.shape[1:]))


def with_frames_stacked(model: ModelProto) -> ModelProto:
    """Make a network that takes two frames as two inputs take them as one, joined by channel.

    Any other network is returned as it is.
    """
    inputs = _inputs_without_weights(model)
    if len(inputs) != 2:
        return model
    first, second = inputs
    lengths = _declared_lengths(first)
    if len(lengths) != 4 or lengths != _declared_lengths(second):
        return model

    channels_last = lengths[3] in _IMAGE_CHANNELS and lengths[1] not in _IMAGE_CHANNELS
    channel_axis = 3 if channels_last else 1
    shape = [length or None for length in lengths]
    shape[channel_axis] = 2 * (lengths[channel_axis] or 3)
    frames = helper.make_tensor_value_info(_FRAMES, first.type.tensor_type.elem_type, shape)
    split = helper.make_node(
        "Split", [_FRAMES], [first.name, second.name], axis=channel_axis, num_outputs=2
    )

    result = copied(model)
    replace_all(result.graph.node, [split, *model.graph.node])
    replace_all(result.graph.input, [frames])
    return result


def with_pixel_input(
    model: ModelProto,
    shape: tuple[int, int, int],
    gain: ArrayLike,
    offset: ArrayLike,
    swap_red_and_blue: bool,
) -> ModelProto:
    """Return a copy that takes uint8 pixels, and feeds the network pixel × gain + offset.

    Args:
        model: The network, in any layout that `network_input` knows.
        shape: The height, width and channels of an image.
        gain: One number, or one for each channel.
        offset: One number, or one for each channel.
        swap_red_and_blue: Whether the network takes BGR.
    """
    source = network_input(model)
    height, width, channels = shape
    nodes = Nodes("input")

    tensor = PIXELS
    if swap_red_and_blue:
        channels_by_frame = np.arange(channels).reshape(-1, 3)
        order = nodes.constant(channels_by_frame[:, ::-1].ravel(), np.int64)
        tensor = nodes.add("Gather", tensor, order, axis=3)

    if source.layout == "nhwc":
        per_channel = [-1]
    else:
        per_channel = [-1, 1, 1]
        tensor = nodes.add("Transpose", tensor, perm=[0, 3, 1, 2])

    tensor = nodes.add("Cast", tensor, to=TensorProto.FLOAT)
    nodes.constant(np.reshape(gain, per_channel), np.float32, _GAIN)
    tensor = nodes.add("Mul", tensor, _GAIN)
    nodes.constant(np.reshape(offset, per_channel), np.float32, _OFFSET)
    tensor = nodes.add("Add", tensor, _OFFSET)

    if source.layout == "flat":
        tensor = nodes.add("Flatten", tensor)
    elif source.layout == "nhw":
        tensor = nodes.add("Reshape", tensor, nodes.constant([-1, height, width], np.int64))
    nodes.add("Cast", tensor, to=source.element_type, output=source.name)

    result = copied(model)
    result.ir_version = max(model.ir_version, IR_VERSION_WITHOUT_WEIGHT_INPUTS)
    replace_all(result.graph.node, [*nodes.made, *model.graph.node])
    replace_all(result.graph.input, [_pixel_input(source.batch, shape)])
    return result


def set_scaling(model: ModelProto, gain: ArrayLike, offset: ArrayLike) -> ModelProto:
    """Change, in place, the gain and offset that `with_pixel_input` gave a model."""
    replacements = {_GAIN: gain, _OFFSET: offset}
    for node in model.graph.node:
        name = node.output[0]
        if name in replacements:
            constant = node.attribute[0].t
            values = np.reshape(replacements[name], [-1, *constant.dims[1:]])
            constant.CopyFrom(numpy_helper.from_array(values.astype(np.float32)))
    return model


def with_free_batch(model: ModelProto) -> ModelProto:
    """Return a copy without the fixed batch size.

    This guesses which reshapes name the batch size, so the caller must check the result.
    """
    batch, *image_shape = _declared_lengths(model.graph.input[0])
    constants = constant_tensors(model)
    result = copied(model)
    nodes = Nodes("batch")
    for node in result.graph.node:
        if node.op_type != "Reshape" or node.input[-1] not in constants:
            continue
        lengths = numpy_helper.to_array(constants[node.input[-1]]).tolist()
        if lengths[:1] == [batch]:
            # Reshape infers at most one length from -1, and copies any number of them from 0.
            free_length = 0 if -1 in lengths else -1
            node.input[1] = nodes.constant([free_length, *lengths[1:]], np.int64)
            del node.attribute[:]  # With `allowzero`, a 0 would be taken literally.
    replace_all(result.graph.node, [*nodes.made, *result.graph.node])
    replace_all(result.graph.input, [_pixel_input(None, tuple(image_shape))])
    return result


def quantises_dynamically(model: ModelProto) -> bool:
    """Return whether the network rounds by a whole batch's range, so that images sway others."""
    return any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node)


def with_batches_of_one(model: ModelProto) -> ModelProto:
    """Return a copy whose batch size is fixed at one."""
    result = copied(model)
    batch_axis = result.graph.input[0].type.tensor_type.shape.dim[0]
    batch_axis.dim_value = 1
    return result


def with_float_pixels(model: ModelProto) -> ModelProto:
    """Return a copy that takes float pixels, so that added noise is not rounded or clipped."""
    result = copied(model)
    result.graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT
    for node in result.graph.node:
        if node.op_type == "Cast" and node.name.startswith("demur/input/"):
            (target_type,) = node.attribute
            if target_type.i == TensorProto.UINT8:
                target_type.i = TensorProto.FLOAT
    return result


def _inputs_without_weights(model: ModelProto) -> list[ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [source for source in model.graph.input if source.name not in weights]


def _declared_lengths(source: ValueInfoProto) -> list[int]:
    """Return the length of each axis, which is 0 where it is free."""
    return [axis.dim_value for axis in source.type.tensor_type.shape.dim]


def _pixel_input(batch: int | None, shape: tuple[int, ...]) -> ValueInfoProto:
    return helper.make_tensor_value_info(PIXELS, TensorProto.UINT8, [batch or "batch", *shape])
