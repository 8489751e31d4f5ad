"""A new head must be fitted on the features, however the old last layers were written."""

import numpy as np
import onnx
import pytest

from demur.datasets.example import Example
from demur.errors import ModelError
from demur.export.backbone.splitting import headless_network
from demur.export.sources.opening import open_model
from demur.export.sources.source import Source
from demur.runtime.backbone import Backbone
from tests.networks import graph, quantised

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (7, 4, 4, 3), np.uint8)
INPUTS = IMAGES.transpose(0, 3, 1, 2).astype(np.float32) / 255
SHAPES = {
    "first": (8, 3, 1, 1),
    "last": (2, 8, 1, 1),
    "whole": (2, 8, 4, 4),
    "w": (8, 2),
    "v": (8, 2),
    "square": (8, 8),
    "b": (2,),
    "two": (),
}
WEIGHTS = {name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
MAPS = np.maximum(IMAGES / 255 @ WEIGHTS["first"][..., 0, 0].T, 0)
FEATURES = MAPS.mean((1, 2))
TRUNK = "c = Conv(x, first) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p)"
POOLED_TO_Y = "a = GlobalAveragePool(k) y = Flatten(a)"


def network(ending, outputs="float[N, M] y"):
    used = {name: values for name, values in WEIGHTS.items() if f" {name}" in TRUNK + ending}
    return graph(f"(float[N, 3, 4, 4] x) => ({outputs}) {{ {TRUNK} {ending} }}", **used)


def features(model, images=IMAGES):
    backbone = headless_network(Source(model), [Example("", x) for x in IMAGES], {})
    return Backbone(backbone.graph, backbone.layout).run(images).features.numpy()


@pytest.mark.parametrize(
    "ending",
    [
        "y = Identity(f)",
        "y = Gemm(f, w, b)",
        "z = Gemm(f, w, b) y = Tanh(z)",
        "z = Gemm(f, w) s = Abs(b) y = BatchNormalization(z, b, b, b, s)",
        "z = Gemm(f, w, b) s = Relu(z) y = Softmax(s)",
        "z = Gemm(f, w) e = Exp(z) s = ReduceL1<axes = [1]>(e) y = Div(e, s)",
        "s = Gemm(f, w, b) t = MatMul(f, v) y = Concat<axis = 1>(s, t)",
        "s = Gemm(f, w, b) t = MatMul(f, v) u = Add(s, t) y = Div(u, two)",
        "s = Gemm(f, w) t = Gemm(f, v) u = Softmax(s) g = Sigmoid(t) y = Concat<axis = 1>(u, g)",
        f"m = Conv(r, last) k = Relu(m) {POOLED_TO_Y}",
    ],
)
def test_the_last_layers_are_dropped(ending):
    assert features(network(ending)) == pytest.approx(FEATURES, abs=1e-5)


def test_heads_on_separate_branches_each_give_their_features():
    ending = "g = Gemm(f, square) h = Relu(g) s = Gemm(f, w) t = Gemm(h, v) y = Add(s, t)"
    hidden = np.maximum(FEATURES @ WEIGHTS["square"], 0)
    assert features(network(ending)) == pytest.approx(np.hstack([FEATURES, hidden]), abs=1e-5)


def test_an_embedding_that_a_head_reads_is_kept():
    model = network("e = Gemm(f, square) y = Gemm(e, w)", "float[N, 8] e, float[N, 2] y")
    assert features(model) == pytest.approx(FEATURES @ WEIGHTS["square"], abs=1e-5)


def test_a_convolution_over_the_whole_map_is_a_last_layer():
    expected = MAPS.transpose(0, 3, 1, 2).reshape(len(MAPS), -1)
    assert features(network("m = Conv(r, whole) y = Flatten(m)")) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("g = Gemm(f, w) y = Relu(g)", np.maximum(FEATURES @ WEIGHTS["w"], 0)),
        ("g = Gemm(f, square) y = Tanh(g)", np.tanh(FEATURES @ WEIGHTS["square"])),
    ],
)
def test_a_backbone_keeps_its_hidden_layer(ending, expected):
    assert features(network(ending)) == pytest.approx(expected, abs=1e-5)


def test_scores_from_no_layer_are_refused():
    with pytest.raises(ModelError, match=r"last layer.*Softmax node 'y'"):
        features(network("m = Mul(r, r) a = GlobalMaxPool(m) z = Flatten(a) y = Softmax(z)"))


def test_a_node_that_may_hide_a_layer_is_refused():
    weights = ", ".join(["1.0"] * 8)
    model = network(f"y = ai.onnx.ml.LinearRegressor<coefficients = [{weights}]>(f)")
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    with pytest.raises(ModelError, match=r"last layer.*LinearRegressor node 'y'"):
        features(model)


def test_a_last_layer_inside_a_function_is_dropped(tmp_path):
    model = network("y = own.Head(f, w)")
    function = '<domain: "own", opset_import: ["": 17]> Head (a, m) => (z) { z = MatMul(a, m) }'
    model.functions.append(onnx.parser.parse_function(function))
    model.opset_import.append(onnx.helper.make_opsetid("own", 1))
    onnx.save(model, tmp_path / "net.onnx")
    assert features(open_model(tmp_path / "net.onnx").network) == pytest.approx(FEATURES, abs=1e-5)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize(
    "ending",
    [
        "y = Identity(f)",
        "y = Gemm(f, w, b)",
        "m = MatMul(f, w) z = Add(m, b) y = Softmax(z)",
        "s = Gemm(f, w, b) t = MatMul(f, v) y = Concat<axis = 1>(s, t)",
        f"k = Conv(r, last) {POOLED_TO_Y}",
    ],
)
def test_int8_files_give_their_features(form, ending, tmp_path):
    model = quantised(network(ending), form, INPUTS, tmp_path)
    assert features(model) == pytest.approx(FEATURES, abs=0.03)


def test_with_dynamic_quantisation_an_image_is_not_swayed_by_its_batch(tmp_path):
    model = quantised(network("y = Gemm(f, w, b)"), "dynamic", INPUTS, tmp_path)
    dark = IMAGES[:1] // 16
    assert np.array_equal(features(model, dark), features(model, np.vstack([dark, IMAGES]))[:1])
