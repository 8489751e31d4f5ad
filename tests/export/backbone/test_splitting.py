"""Heads and inputs as exporters write them, each against the same arithmetic in NumPy."""

import numpy as np
import onnx
import pytest
import torch
from scipy.special import softmax

from demur.datasets.example import Example
from demur.errors import ModelError
from demur.export.backbone.preparation import prepare_network
from demur.export.backbone.regression import regression_network
from demur.export.backbone.splitting import headless_network, split_network
from demur.export.sources.opening import open_model
from demur.export.sources.source import Source
from demur.runtime.backbone import Backbone
from demur.uncertainty.laplace.posterior import linear
from tests.networks import graph

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (7, 4, 4, 3), np.uint8)
W = RANDOM.normal(size=(5, 3)).astype(np.float32) * 4
B = RANDOM.normal(size=5).astype(np.float32)
WEIGHTS = {
    "w": W,
    "wt": W.T,
    "kernel": W[..., None, None],
    "b": B,
    "one": W[:1],
    "minus": np.float32(-1),
    "row": np.array([1, 3]),
    "planes": np.array([0, 3, 4, 4]),
}
POOLED = IMAGES.mean((1, 2)) / 255
LOGITS = POOLED @ W.T + B
NCHW = "float[N, 3, 4, 4]"
POOL = "p = GlobalAveragePool(x) f = Flatten(p)"
GEMM = "y = Gemm<transB = 1>(f, w, b)"


def extracted(declared, body, opset=17, **options):
    model = graph(f"({declared} x) => (float[N, M] y) {{ {body} }}", opset, **WEIGHTS)
    return split_network(Source(model), [Example("", image) for image in IMAGES], options)


def output_of(network):
    return Backbone(network.backbone.graph, network.backbone.layout).run(IMAGES)


def probabilities(network):
    logits = linear(output_of(network).features, torch.from_numpy(network.weights[0]))
    return logits.softmax(1).numpy()


@pytest.mark.parametrize(
    ("body", "logits"),
    [
        (f"{POOL} {GEMM}", LOGITS),
        (f"{POOL} y = Gemm<alpha = 2.0, beta = 3.0>(f, wt, b)", 2 * POOLED @ W.T + 3 * B),
        (f"{POOL} m = MatMul(f, wt) y = Add(b, m)", LOGITS),
        (f"{POOL} t = Transpose(w) y = MatMul(f, t)", LOGITS - B),
        (f"{POOL} z = Gemm(f, wt, b) s = Sub(z, b) d = Div(s, b) y = Mul(d, b)", LOGITS - B),
        (
            "c = Conv(x, kernel, b) r = Relu(c) p = GlobalAveragePool(r) y = Flatten(p)",
            (IMAGES / 255 @ W.T + B).clip(0).mean((1, 2)),
        ),
        (f"{POOL} z = Gemm(f, wt, b) y = Softmax(z)", LOGITS),
        (f"{POOL} z = Gemm(f, wt, b) y = LogSoftmax(z)", LOGITS),
        (f"{POOL} z = Gemm(f, wt, b) s = Softmax(z) y = Log(s)", LOGITS),
        ("p = GlobalAveragePool(x) c = Conv(p, kernel, b) y = Flatten(c)", LOGITS),
        ("c = Conv(x, kernel, b) p = GlobalAveragePool(c) y = Flatten(p)", LOGITS),
        (f"{POOL} z = Gemm<transB = 1>(f, one) y = Sigmoid(z)", POOLED @ W[:1].T * [0, 1]),
    ],
)
def test_heads(body, logits):
    assert probabilities(extracted(NCHW, body)) == pytest.approx(softmax(logits, axis=1), abs=1e-5)


@pytest.mark.parametrize(
    ("declared", "body", "logits"),
    [
        ("float[N, 3, H, W]", POOL, LOGITS),
        ("float[2, 3, 4, 4]", POOL, LOGITS),
        ("float[N, 4, 4, 3]", "f = ReduceMean<axes = [1, 2], keepdims = 0>(x)", LOGITS),
        ("float[N, 48]", "r = Reshape(x, planes) p = GlobalAveragePool(r) f = Flatten(p)", LOGITS),
        (
            "float16[N, 3, 4, 4]",
            "c = Cast<to = 1>(x) p = GlobalAveragePool(c) f = Flatten(p)",
            LOGITS,
        ),
        (
            "uint8[N, 3, 4, 4]",
            "c = Cast<to = 1>(x) p = GlobalAveragePool(c) f = Flatten(p)",
            255 * POOLED @ W.T + B,
        ),
    ],
)
def test_inputs(declared, body, logits):
    found = probabilities(extracted(declared, f"{body} {GEMM}"))
    assert found == pytest.approx(softmax(logits, axis=1), abs=1e-3)


def test_a_batch_size_of_one_is_freed(caplog):
    network = extracted("float[1, 3, 4, 4]", f"p = GlobalAveragePool(x) f = Reshape(p, row) {GEMM}")
    assert probabilities(network) == pytest.approx(softmax(LOGITS, axis=1), abs=1e-5)
    assert "batch size is fixed" not in caplog.text


def test_a_batch_size_that_cannot_be_freed_still_gives_each_image_its_own_answer(caplog):
    body = f"m = ReduceMean<axes = [0]>(x) p = GlobalAveragePool(m) f = Flatten(p) {GEMM}"
    network = extracted("float[1, 3, 4, 4]", body)
    assert probabilities(network) == pytest.approx(softmax(LOGITS, axis=1), abs=1e-5)
    assert "batch size is fixed" in caplog.text


def test_a_network_that_mixes_the_images_of_a_batch_is_refused():
    centred = "m = ReduceMean<axes = [0]>(x) d = Sub(x, m)"
    body = f"{centred} p = GlobalAveragePool(d) f = Flatten(p) {GEMM}"
    with pytest.raises(ModelError, match="evaluation mode"):
        extracted(NCHW, body)


def test_scaling_and_channel_order_are_part_of_the_graph():
    mean, std = [100, 110, 120], [50, 60, 70]
    network = extracted(NCHW, f"{POOL} {GEMM}", colour="bgr", scale=1, mean=mean, std=std)
    logits = (255 * POOLED[:, ::-1] - mean) / std @ W.T + B
    assert probabilities(network) == pytest.approx(softmax(logits, axis=1), abs=1e-5)


def test_an_old_opset():
    network = extracted(NCHW, f"{POOL} {GEMM}", opset=7)
    assert probabilities(network) == pytest.approx(softmax(LOGITS, axis=1), abs=1e-5)


def test_a_head_that_is_not_linear_is_refused_by_its_node():
    with pytest.raises(ModelError, match="Tanh node 'y'"):
        extracted(NCHW, f"{POOL} z = Gemm(f, wt, b) y = Tanh(z)")


def test_a_head_that_does_not_give_the_original_logits_is_refused():
    body = f"{POOL} z = Gemm(f, wt, b) y = Transpose(z)"
    with pytest.raises(ModelError, match="disagree"):
        extracted(NCHW, body)


def test_a_size_that_the_network_cannot_take_is_refused():
    with pytest.raises(ModelError, match=r"takes \(4, 4, 3\)"):
        extracted(NCHW, f"{POOL} {GEMM}", size=8)


def from_file(model, folder, **saving):
    onnx.save(model, folder / "net.onnx", **saving)
    source = open_model(folder / "net.onnx")
    return source, split_network(source, [Example("", image) for image in IMAGES], {})


def test_external_weights_an_ancient_opset_and_a_label_output(tmp_path):
    body = f"{POOL} {GEMM} best = ArgMax<axis = 1>(y)"
    text = f"(float[1, 3, 4, 4] x) => (int64[1, 1] best, float[1, 5] y) {{ {body} }}"
    model = graph(text.replace("(f, w, b)", "(f, w, bias)"), 6, w=W, bias=B[None])
    model.graph.node[2].attribute.append(onnx.helper.make_attribute("broadcast", 1))
    _, network = from_file(model, tmp_path, save_as_external_data=True, size_threshold=0)
    assert len(list(tmp_path.iterdir())) == 2
    assert probabilities(network) == pytest.approx(softmax(LOGITS, axis=1), abs=1e-5)


@pytest.mark.parametrize(
    "names", ["{1: 'b', 0: 'a', 2: 'c', 3: 'd', 4: 'e'}", '["a", "b", "c", "d", "e"]']
)
def test_names_and_size_come_from_metadata(names, tmp_path):
    model = graph(f"(float[N, 3, H, W] x) => (float[N, 5] y) {{ {POOL} {GEMM} }}", **WEIGHTS)
    onnx.helper.set_model_props(model, {"names": names, "imgsz": "[8, 6]"})
    source, network = from_file(model, tmp_path)
    assert (source.names, network.backbone.preprocessing.shape) == (list("abcde"), (8, 6, 3))


def test_inner_layers_give_their_weights_inputs_and_slopes():
    # The activation is SiLU, in two nodes, after a bias in a third.
    inner = "m = MatMul(f, wt) a = Add(m, b) s = Sigmoid(a) h = Mul(a, s)"
    model = graph(f"({NCHW} x) => (float[N, 3] y) {{ {POOL} {inner} y = Gemm(h, w) }}", **WEIGHTS)
    examples = [Example("", image) for image in IMAGES]
    network = split_network(Source(model), examples, {}, layers=2)
    (layer,) = output_of(network).inner
    sigmoid = 1 / (1 + np.exp(-LOGITS))
    assert network.weights[1][:, :-1] == pytest.approx(W)
    assert layer.inputs.numpy() == pytest.approx(POOLED, abs=1e-6)
    assert layer.slopes.numpy() == pytest.approx(sigmoid * (1 + LOGITS * (1 - sigmoid)), abs=1e-3)
    with pytest.raises(ModelError, match=r"Flatten node 'f'.*at most 2"):
        split_network(Source(model), examples, {}, layers=3)


def test_of_an_embedding_and_an_answer_the_answer_is_taken():
    outputs = "float[N, 5] e, float[N, 3] y"
    model = graph(
        f"({NCHW} x) => ({outputs}) {{ {POOL} e = Gemm(f, wt) y = Gemm(e, w) }}", **WEIGHTS
    )
    network = split_network(Source(model), [Example("", image) for image in IMAGES], {})
    assert network.weights[0].shape == (3, 6)


def test_an_answer_that_is_turned_round_is_refused():
    with pytest.raises(ModelError, match="Mul node 'y'"):
        extracted(NCHW, f"{POOL} z = Gemm<transB = 1>(f, one) s = Sigmoid(z) y = Mul(s, minus)")


def test_a_lone_logit_squeezed_to_a_scalar():
    network = extracted("float[1, 3, 4, 4]", f"{POOL} z = Gemm<transB = 1>(f, one) y = Squeeze(z)")
    assert probabilities(network) == pytest.approx(softmax(POOLED @ W[:1].T * [0, 1], 1), abs=1e-5)


def test_inner_layers_in_float16():
    body = f"{POOL} a = Gemm(f, wt, b) h = Relu(a) y = Gemm(h, w)"
    halves = {name: WEIGHTS[name].astype(np.float16) for name in ("w", "wt", "b")}
    model = graph(f"(float16[N, 3, 4, 4] x) => (float16[N, 3] y) {{ {body} }}", **halves)
    network = split_network(Source(model), [Example("", image) for image in IMAGES], {}, layers=2)
    (layer,) = output_of(network).inner
    assert layer.slopes.numpy() == pytest.approx(1.0 * (LOGITS > 0), abs=1e-3)


@pytest.mark.parametrize(
    ("published", "options", "new_head", "geometry"),
    [
        ("crop", {}, True, ("stretch", None)),
        ("stretch", {}, True, ("stretch", None)),
        ("stretch", {"fit": "stretch"}, True, ("stretch", None)),
        ("crop", {"fit": "pad"}, True, ("pad", None)),
        ("crop", {"fit": "crop"}, True, ("crop", 6)),
        ("stretch", {"fit": "crop"}, True, ("crop", 6)),
        ("crop", {"resize": 5}, True, ("crop", 5)),
        ("crop", {}, False, ("crop", 6)),
    ],
)
def test_a_new_head_sees_the_whole_frame_by_default(published, options, new_head, geometry):
    model = graph(f"({NCHW} x) => (float[N, 5] y) {{ {POOL} {GEMM} }}", **WEIGHTS)
    source = Source(model, {"size": 4, "fit": published, "resize": 6, "mean": 0.5})
    examples = [Example("", image) for image in IMAGES]
    if new_head:
        preprocessing = headless_network(source, examples, options).preprocessing
    else:
        preprocessing = split_network(source, examples, options).backbone.preprocessing
    assert (preprocessing.fit, preprocessing.resize) == geometry
    assert preprocessing.mean == (0.5,)


@pytest.mark.parametrize(
    ("height", "width", "columns", "rows"),
    [
        (100, 200, (0, 255), (0, 255)),
        (101, 202, (0, 255), (0, 255)),
        (400, 800, (0, 255), (0, 255)),
        (200, 200, (0, 255), (64, 191)),
        (100, 400, (64, 191), (0, 255)),
    ],
)
def test_a_crop_that_is_not_square_keeps_all_that_its_shape_allows(height, width, columns, rows):
    network = extracted("float[N, 3, H, W]", f"{POOL} {GEMM}", fit="crop", size=(100, 200))
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    found = network.backbone.preprocessing.pixels(np.stack([x, y, y], 2).round().astype(np.uint8))
    assert found[0, [0, -1], 0].tolist() == pytest.approx(columns, abs=2)
    assert found[[0, -1], 0, 1].tolist() == pytest.approx(rows, abs=2)


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [
        ("float[N, 5] y", "y = Sigmoid(z)"),
        ("float[N, 5] y", "s = Sigmoid(z) y = Log(s)"),
        ("float[N, 5] logits, float[N, 5] y", "logits = Identity(z) y = Sigmoid(z)"),
    ],
)
def test_a_multi_label_network_is_only_a_backbone_or_a_regressor(outputs, ending):
    text = f"({NCHW} x) => ({outputs}) {{ {POOL} z = Gemm(f, wt, b) {ending} }}"
    source = Source(graph(text, **WEIGHTS))
    examples = [Example("", image) for image in IMAGES]
    with pytest.raises(ModelError, match=r"multi-label.*Sigmoid node.*`new_head`"):
        split_network(source, examples, {})
    assert headless_network(source, examples, {}).layout.feature_width == 3
    assert regression_network(prepare_network(source, examples, {}, passes=True)).shape == [5]


@pytest.mark.parametrize(
    ("pixel_format", "pixel_range", "inputs"),
    [
        ("Bgr8", "NominalRange_0_255", 255 * POOLED[:, ::-1]),
        ("rgb8", "normalized_1_1", 2 * POOLED - 1),
        ("Bgr8", "Normalized_0_1", POOLED[:, ::-1]),
        ("Rgb8", "NominalRange_16_235", 16 + 219 * POOLED),
    ],
)
def test_the_standard_image_metadata_is_followed(pixel_format, pixel_range, inputs, tmp_path):
    model = graph(f"({NCHW} x) => (float[N, 5] y) {{ {POOL} {GEMM} }}", **WEIGHTS)
    metadata = {"Image.BitmapPixelFormat": pixel_format, "Image.NominalPixelRange": pixel_range}
    onnx.helper.set_model_props(model, metadata)
    _, network = from_file(model, tmp_path)
    assert output_of(network).features.numpy() == pytest.approx(inputs, abs=1e-3)


@pytest.mark.parametrize(("size", "fit"), [("[8, 8]", "crop"), ("[8, 6]", "stretch")])
def test_yolo_crops_only_to_a_square(size, fit, tmp_path):
    model = graph(f"(float[N, 3, H, W] x) => (float[N, 5] y) {{ {POOL} {GEMM} }}", **WEIGHTS)
    onnx.helper.set_model_props(model, {"author": "Ultralytics", "imgsz": size})
    assert from_file(model, tmp_path)[1].backbone.preprocessing.fit == fit
