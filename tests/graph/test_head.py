"""Endings that are more than one plain layer, each against what onnxruntime makes of the file."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.transformers.float16 import convert_float_to_float16
from scipy.special import softmax

from demur.datasets.example import Example
from demur.errors import ModelError
from demur.export.backbone.splitting import headless_network, split_network
from demur.export.sources.opening import open_model
from demur.export.sources.source import Source
from demur.runtime.backbone import Backbone
from demur.runtime.session import Session
from tests.networks import graph, quantised

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (7, 1, 1, 3)) * RANDOM.random((7, 4, 4, 3))
IMAGES = IMAGES.astype(np.uint8)
INPUTS = IMAGES.transpose(0, 3, 1, 2).astype(np.float32) / 255
EXAMPLES = [Example("", image) for image in IMAGES]
SHAPES = {
    "first": (8, 3, 1, 1),
    "last": (3, 8, 1, 1),
    "whole": (3, 8, 4, 4),
    "window": (3, 8, 3, 3),
    "w": (8, 3),
    "wt": (3, 8),
    "v": (8, 3),
    "column": (8, 1),
    "square": (8, 8),
    "b": (3,),
    "b8": (8,),
}
WEIGHTS = {name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
WEIGHTS |= {
    "one": np.float32(1),
    "two": np.float32(2),
    "spread": np.float32([0.5, 1, 2]),
    "spread8": np.linspace(0.5, 2, 8, dtype=np.float32),
    "zero": np.array(0),
    "axis0": np.array([0]),
    "axis1": np.array([1]),
    "end": np.array([2**63 - 1]),
    "some": np.array([5, 0, 2]),
    "by_place": np.array([0, 8, 16]),
    "table": np.array(["cat", "dog", "owl"], object),
}
TRUNK = "c = Conv(x, first) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p)"
TWO_HEADS = "s = Gemm(f, w, b) t = MatMul(f, v)"
SECOND_BRANCH = "s = Gemm(f, w, b) g = MatMul(f, square) h = Relu(g) t = Gemm(h, v)"
POOLED_TO_Y = "a = GlobalAveragePool(k) y = Flatten(a)"
SOFTMAX = "z = Gemm(f, w, b) y = Softmax(z)"


def network(ending, outputs="float[N, M] y"):
    words = f"{TRUNK} {ending}".translate(str.maketrans("(),", "   ")).split()
    used = {name: values for name, values in WEIGHTS.items() if name in words}
    return graph(f"(float[N, 3, 4, 4] x) => ({outputs}) {{ {TRUNK} {ending} }}", **used)


def own_output(model):
    session = Session(model.SerializeToString())
    return np.concatenate([session.run(image[None])["y"] for image in INPUTS])


def features_and_probabilities(source):
    split = split_network(source, EXAMPLES, {})
    features = Backbone(split.backbone.graph, split.backbone.layout).run(IMAGES).features.numpy()
    weights = split.weights[0]
    return features, softmax(features @ weights[:, :-1].T + weights[:, -1], axis=1)


def opened(model, folder):
    onnx.save(model, folder / "net.onnx")
    return open_model(folder / "net.onnx")


@pytest.mark.parametrize(
    ("ending", "width"),
    [
        (f"{TWO_HEADS} u = Add(s, t) y = Div(u, two)", 8),
        (f"{TWO_HEADS} y = Mean(s, t)", 8),
        (f"{TWO_HEADS} y = Sub(s, t)", 8),
        (f"{SECOND_BRANCH} u = Add(s, t) y = Div(u, two)", 16),
        (f"{SECOND_BRANCH} y = Concat<axis = 1>(s, t)", 16),
        (
            f"{SECOND_BRANCH} i = Unsqueeze(s, axis0) j = Unsqueeze(t, axis0) "
            "k = Concat<axis = 0>(i, j) y = ReduceMean<axes = [0], keepdims = 0>(k)",
            16,
        ),
        (
            "i = BatchNormalization(f, b8, b8, b8, spread8) s = Gemm(i, w, b) "
            "j = BatchNormalization(f, spread8, b8, spread8, spread8) t = Gemm(j, v) y = Add(s, t)",
            8,
        ),
        ("z = Gemm(f, w) y = BatchNormalization<epsilon = 0.1>(z, b, spread, b, spread)", 8),
        ("z = Gemm(f, w) n = Neg(z) y = Sub(b, n)", 8),
        ("z = Gemm(f, square, b8) y = Slice(z, axis1, end, axis1)", 8),
        ("z = Gemm(f, square, b8) y = Gather<axis = 1>(z, some)", 8),
        ("k = Conv(r, whole, b) y = Flatten(k)", 128),
        (f"m = Conv(r, last) k = BatchNormalization(m, b, b, b, spread) {POOLED_TO_Y}", 8),
        (
            "i = Reshape(r, by_place) j = Transpose<perm = [0, 2, 1]>(i) k = MatMul(j, w) "
            "y = ReduceMean<axes = [1], keepdims = 0>(k)",
            8,
        ),
        ("i = Unsqueeze(f, axis1) k = MatMul(i, w) y = Gather<axis = 1>(k, zero)", 8),
    ],
)
def test_affine_endings_fold_into_one_layer(ending, width, caplog):
    model = network(ending)
    features, found = features_and_probabilities(Source(model))
    assert found == pytest.approx(softmax(own_output(model), axis=1), abs=1e-4)
    assert features.shape[1] == width
    assert "stands in" not in caplog.text


@pytest.mark.parametrize(
    ("ending", "output", "node"),
    [
        ("z = Gemm(f, w, b) k = Relu(z) y = Softmax(k)", None, "Relu node 'k'"),
        ("m = Conv(r, last) k = GlobalMaxPool(m) y = Flatten(k)", "logits", "MaxPool node 'k'"),
        (f"k = Conv(r, window) {POOLED_TO_Y}", None, "Conv node 'k'"),
    ],
)
def test_an_identity_layer_stands_in_where_the_logits_are_known(ending, output, node, caplog):
    model = network(ending)
    _, found = features_and_probabilities(Source(model, output=output))
    expected = own_output(model) if "Softmax" in ending else softmax(own_output(model), axis=1)
    assert found == pytest.approx(expected, abs=1e-5)
    assert node in caplog.text


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (f"{TWO_HEADS} i = Softmax(s) j = Softmax(t) y = Mean(i, j)", "Softmax node 'i'"),
        ("z = Gemm(f, w) s = Softmax(z) y = Mul(s, spread)", "Mul node 'y'"),
        ("z = Gemm(f, column) s = Sigmoid(z) y = Sub(one, s)", "Sub node 'y'"),
        (f"m = Conv(r, last) k = Softmax<axis = 1>(m) {POOLED_TO_Y}", r"shaped \(3, 4, 4\)"),
        ("y = Tanh(f)", "Tanh node 'y'"),
    ],
)
def test_an_answer_that_is_no_softmax_of_logits_is_refused(ending, cause):
    with pytest.raises(ModelError, match=cause):
        split_network(Source(network(ending)), EXAMPLES, {})


def test_only_the_last_layer_of_two_branches_can_be_uncertain():
    with pytest.raises(ModelError, match=r"2 branches.*at most 1"):
        split_network(Source(network(f"{SECOND_BRANCH} y = Add(s, t)")), EXAMPLES, {}, layers=2)


def test_a_probability_beside_its_complement():
    model = network("z = Gemm(f, column) s = Sigmoid(z) t = Sub(one, s) y = Concat<axis = 1>(t, s)")
    _, found = features_and_probabilities(Source(model))
    assert found == pytest.approx(own_output(model), abs=1e-5)


BEST = "best = ArgMax<axis = 1>(y)"
PETS = ["cat", "dog", "owl"]


@pytest.mark.parametrize(
    ("decision", "names"),
    [
        ("answer = ArgMax<axis = 1>(y)", None),
        ("top, answer = TopK(y, axis1)", None),
        ('answer = ai.onnx.ml.ZipMap<classlabels_strings = ["cat", "dog", "owl"]>(y)', PETS),
        ("answer = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5, 8]>(y)", ["3", "5", "8"]),
        (f"{BEST} answer = Gather(table, best)", PETS),
        (f"{BEST} i = ai.onnx.ml.ArrayFeatureExtractor(table, best) answer = Identity(i)", PETS),
        (
            f"{BEST} answer = ai.onnx.ml.CategoryMapper<cats_int64s = [2, 0, 1], "
            'cats_strings = ["owl", "cat", "dog"]>(best)',
            PETS,
        ),
    ],
)
def test_scores_and_names_are_found_behind_a_decision(decision, names, tmp_path):
    model = network(f"{SOFTMAX} {decision}")
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="answer"))
    source = opened(model, tmp_path)
    assert source.names == names
    _, found = features_and_probabilities(source)
    assert found == pytest.approx(own_output(network(SOFTMAX)), abs=1e-5)
    assert headless_network(source, EXAMPLES, {}).layout.feature_width == 8


def test_an_output_that_is_a_constant_is_passed_over():
    model = network("y = Gemm(f, w, b)", "float[N, 3] y, float[3] b")
    assert split_network(Source(model), EXAMPLES, {}).weights[0].shape == (3, 9)


def test_nodes_may_come_in_any_order(tmp_path):
    model = network(SOFTMAX)
    model.graph.node.reverse()
    _, found = features_and_probabilities(opened(model, tmp_path))
    assert found == pytest.approx(own_output(model), abs=1e-5)


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_what_the_float16_converter_writes(keep_io_types, tmp_path):
    model = convert_float_to_float16(network(SOFTMAX), keep_io_types=keep_io_types)
    _, found = features_and_probabilities(opened(model, tmp_path))
    assert found == pytest.approx(own_output(network(SOFTMAX)), abs=5e-3)


def test_nodes_in_a_circle_are_refused(tmp_path):
    with pytest.raises(ModelError, match="circle"):
        opened(network("z = Add(f, y) y = Relu(z)"), tmp_path)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "ending",
    [
        "y = Gemm<transB = 1>(f, wt, b)",
        "m = MatMul(f, w) z = Add(m, b) y = Softmax(z)",
        f"{TWO_HEADS} y = Concat<axis = 1>(s, t)",
        f"k = Conv(r, last, b) {POOLED_TO_Y}",
    ],
)
def test_int8_files_keep_their_last_layer(form, per_channel, ending, tmp_path):
    model = quantised(network(ending), form, INPUTS, tmp_path, per_channel)
    features, found = features_and_probabilities(Source(model))
    expected = own_output(model) if "Softmax" in ending else softmax(own_output(model), axis=1)
    assert found == pytest.approx(expected, abs=0.02)
    assert features.shape[1] == 8


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_relu_that_was_folded_into_a_range_is_kept(form, tmp_path):
    ending = f"m = Conv(r, last, b) k = Relu(m) {POOLED_TO_Y}"
    model = quantised(network(ending), form, INPUTS, tmp_path)
    _, found = features_and_probabilities(Source(model))
    assert found == pytest.approx(softmax(own_output(model), axis=1), abs=0.02)


def test_a_multi_label_int8_file_is_refused(tmp_path):
    model = quantised(network("z = Gemm(f, w, b) y = Sigmoid(z)"), "QOperator", INPUTS, tmp_path)
    with pytest.raises(ModelError, match="multi-label"):
        split_network(Source(model), EXAMPLES, {})


def test_probabilities_may_come_from_their_logarithms():
    model = network("z = Gemm(f, w, b) l = LogSoftmax(z) y = Exp(l)")
    _, probabilities = features_and_probabilities(Source(model))
    assert probabilities == pytest.approx(own_output(model), abs=1e-5)
