import numpy as np
import onnx
import pytest

from demur.graph import quantisation
from demur.graph.inputs import with_pixel_input
from demur.runtime.session import Session
from tests import networks

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (40, 16, 16, 3), np.uint8)


def normal(*shape):
    return RANDOM.normal(0, 1, shape).astype(np.float32)


def as_graph(text, **weights):
    model = networks.graph(f"(float[N, 3, 16, 16] x) => (float[N, C] y) {{ {text} }}", **weights)
    return with_pixel_input(model, (16, 16, 3), 1 / 255, 0, False).SerializeToString()


def error(graph):
    quantised = quantisation.quantised(graph, IMAGES[:32])
    exact, found = (Session(each).run(IMAGES[32:])["y"] for each in (graph, quantised))
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("groups", [1, 3])
def test_rounding_leaves_a_convolutions_average_where_it_was(groups, monkeypatch):
    kernels = normal(30, 3 // groups, 5, 5)
    kernels[:, :, 0, :2] = [40, -40]  # A coarse grid for the others.
    graph = as_graph(
        f"""maps = Conv<group = {groups}>(x, kernels, bias)
            y = ReduceMean<keepdims = 0, axes = [2, 3]>(maps)""",
        kernels=kernels,
        bias=normal(30),
    )
    careful = error(graph)
    monkeypatch.setattr(quantisation, "round_convolution", lambda model, layer: None)
    assert careful < error(graph) / 3


def transformer(gains, weights):
    return as_graph(
        """tokens = Reshape(x, shape)
           normalised = LayerNormalization(tokens, gains)
           mixed = MatMul(normalised, weights)
           more = MatMul(mixed, second)
           y = Flatten(more)""",
        shape=np.array([-1, 12, 64]),
        gains=gains,
        weights=weights,
        second=normal(64, 64),
    )


def quantised_products(graph):
    model = onnx.load_from_string(quantisation.quantised(graph, IMAGES))
    types = [tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) == 2]
    return types.count(onnx.TensorProto.INT8)


def test_a_transformers_loud_channel_does_not_drown_the_others(monkeypatch):
    gains = np.ones(64, np.float32)
    gains[0] = 30
    graph = transformer(gains, normal(64, 64) / gains[:, None])
    assert quantised_products(graph) == 2
    balanced = error(graph)
    monkeypatch.setattr(quantisation, "_balance_products", lambda model, images: [])
    assert balanced < error(graph) / 2


def test_a_product_that_cannot_be_helped_stays_in_float():
    # The inputs sum to zero, so the answer lies in differences far smaller than the weights.
    graph = transformer(np.ones(64, np.float32), 100 + normal(64, 64))
    assert quantised_products(graph) == 1
    assert error(graph) < 0.03


def test_attention_and_the_patch_embedding_stay_in_float():
    graph = as_graph(
        """patches = Conv<strides = [4, 4]>(x, kernels)
           tokens = Reshape(patches, shape)
           queries = MatMul(tokens, weights)
           scores = MatMul(queries, tokens)
           shares = Softmax(scores)
           mixed = MatMul(shares, tokens)
           y = Flatten(mixed)""",
        kernels=normal(16, 3, 4, 4),
        shape=np.array([-1, 16, 16]),
        weights=normal(16, 16),
    )
    model = onnx.load_from_string(quantisation.quantised(graph, IMAGES))
    rounded = [node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"]
    assert rounded == ["demur/scaled/tokens"]
