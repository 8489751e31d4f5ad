"""Each rule against sampling, on the independent Gaussian inputs that it assumes."""

import numpy as np
import pytest

from demur.errors import ModelError
from demur.graph.adf import conversion
from demur.graph.adf.curves import SMOOTH
from demur.graph.editing import Nodes, addition
from demur.runtime.mc_dropout import MEAN, VARIANCE
from demur.runtime.session import Session
from tests import networks

SHAPE, DRAWS = (4, 6, 7), 20_000
RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.normal(0, 1.5, (1, *SHAPE)).astype(np.float32)
WEIGHTS = {
    name: RANDOM.normal(size=shape).astype(np.float32)
    for name, shape in {
        "kernel": (4, 4, 3, 3),
        "grouped": (4, 2, 3, 3),
        "channel": (4,),
        "slopes": (4, 1, 1),
        "row": (7,),
        "matrix": (7, 5),
        "dense": (4, 168),
    }.items()
} | {"positive": np.float32([0.5, 1, 2, 3])}
HALVES = "a, b = Split<axis = 1, num_outputs = 2>(x) "


def constant(name, *values):
    kind = "ints" if isinstance(values[0], int) else "floats"
    if kind == "floats" and len(values) == 1:
        return f"{name} = Constant<value_float = {values[0]}>() "
    return f"{name} = Constant<value_{kind} = {list(values)}>() "


EXACT = [
    "y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, kernel, channel)",
    "y = Conv<group = 2, dilations = [2, 1]>(x, grouped)",
    "y = ConvTranspose<strides = [2, 2], group = 2>(x, grouped, channel)",
    "f = Flatten(x) y = Gemm<transB = 1, alpha = 0.5, beta = 3.0>(f, dense, channel)",
    "y = MatMul(x, matrix)",
    'y = Einsum<equation = "nchw,wk->nck">(x, matrix)',
    "y = BatchNormalization(x, channel, channel, channel, positive)",
    *(f"y = {operator}(x)" for operator in ("Relu", "Abs", "Neg", "HardSigmoid", "Dropout")),
    *(f"y = {operator}(x)" for operator in ("GlobalAveragePool", "Identity")),
    "y = LeakyRelu<alpha = 0.2>(x)",
    "y = PRelu(x, slopes)",
    constant("low", 0.0) + constant("high", 1.0) + "y = Clip(x, low, high)",
    constant("low", 0.5) + "y = Clip(x, low)",
    constant("high", 0.5) + "y = Clip(x, , high)",
    *(f"y = {operator}(row, x)" for operator in ("Add", "Sub", "Mul", "Max", "Min")),
    "y = Div(x, slopes)",
    "p = GlobalAveragePool(x) y = Add(p, row)",
    *(HALVES + f"y = {op}(a, b)" for op in ("Add", "Sum", "Sub", "Mul", "Max", "Min")),
    HALVES + "t = Transpose<perm = [0, 1, 3, 2]>(b) y = MatMul(a, t)",
    HALVES + "g = GlobalAveragePool(a) y = Mul(g, b)",
    HALVES + "s = Shape(a) c = Expand(row, s) y = Concat<axis = 2>(b, c, a)",
    "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(x)",
    "y = AveragePool<kernel_shape = [5, 5], pads = [4, 4, 4, 4], count_include_pad = 1>(x)",
    "y = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)",
    *(constant("axes", 2, -1) + f"y = Reduce{kind}(x, axes)" for kind in ("Mean", "Sum")),
    *(
        constant("scales", 1.0, 1.0, 2.0, 1.5) + f'y = Resize<mode = "{mode}">(x, , scales)'
        for mode in ("nearest", "linear", "cubic")
    ),
    constant("size", 3, 9)
    + 's = Shape<end = 2>(x) z = Concat<axis = 0>(s, size) y = Resize<mode = "linear">(x, , , z)',
    constant("shape", 0, 8, -1) + "y = Reshape(x, shape)",
    constant("axis", 1) + "u = Unsqueeze(x, axis) y = Squeeze(u, axis)",
    constant("i", 1) + constant("j", 3) + "y = Slice(x, i, j, i)",
    constant("i", 2, 0) + "y = Gather<axis = 1>(x, i)",
    constant("times", 1, 2, 1, 1) + "y = Tile(x, times)",
    "p = GlobalAveragePool(x) s = Shape(x) y = Expand(p, s)",
    "d = DepthToSpace<blocksize = 2>(x) y = SpaceToDepth<blocksize = 2>(d)",
    constant("pads", 0, 0, 1, 2, 0, 0, 0, 1) + constant("fill", 3.0) + "y = Pad(x, pads, fill)",
    "n = IsNaN(x) y = Where(n, row, x)",
    "d = Cast<to = 11>(x) y = CastLike(d, row)",
]
CURVES = [
    *(f"y = {operator}(x)" for operator in sorted(SMOOTH)),
    "s = Sigmoid(x) y = Mul(x, s)",
    constant("root", 1.41421)
    + constant("one", 1.0)
    + "d = Div(x, root) e = Erf(d) a = Add(e, one) y = Mul(x, a)",
    constant("three", 3.0) + "y = Pow(x, three)",
    "y = Add(x, x)",
]
MAXIMA = [
    "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)",
    "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
    "y = MaxPool<kernel_shape = [2, 3], strides = [2, 3], ceil_mode = 1, dilations = [2, 1]>(x)",
    'y = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME_LOWER">(x)',
    constant("axes", -1) + "y = ReduceMax<keepdims = 0>(x, axes)",
]
GLOBAL_MAXIMUM = "y = GlobalMaxPool(x)"
LIFTED = constant("lift", 9.0) + "p = Add(x, lift) "
FIRST_ORDER = [
    "y = Softmax(x)",
    constant("one", 1.0) + "f = Flatten(x) s = Shape<start = 1>(f) g = Expand(one, s) "
    "y = LayerNormalization(f, g, g)",
    "y = InstanceNormalization(x, channel, positive)",
    constant("axes", 2, 3) + "y = ReduceL2(x, axes)",
    *(LIFTED + f"y = {operator}(p)" for operator in ("Sqrt", "Reciprocal")),
    LIFTED + constant("third", 0.33) + "y = Pow(p, third)",
    LIFTED + "a, b = Split<axis = 1, num_outputs = 2>(p) y = Div(a, b)",
]
ATTENTION = (
    "q, k, v, w = Split<axis = 1, num_outputs = 4>(x) t = Transpose<perm = [0, 1, 3, 2]>(k) "
    "s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"
)


class Converted:
    def __init__(self, nodes):
        signature = "(float[N, 4, 6, 7] x) => (float[] y)"
        model = networks.graph(f"{signature} {{ {nodes} }}", 20, **WEIGHTS)
        extra = Nodes("test")
        moments = conversion.adf_addition(
            model, addition(extra.made, [], [extra.add("Identity", "y")]), IMAGE
        )
        self._original = Session(model.SerializeToString())
        self._adf = Session(model.SerializeToString() + moments.SerializeToString())

    def moments(self, std, image=IMAGE):
        """The original output too."""
        outputs = self._adf.run(image, np.float32([std**2]))
        return [outputs[name][0] for name in ("y", MEAN, VARIANCE)]

    def sampled(self, std):
        """The mean, the variance, and the variance's standard error."""
        noise = np.random.default_rng(1).standard_normal((DRAWS, *SHAPE), np.float32)
        outputs = self._original.run(IMAGE + std * noise)["y"]
        squares = (outputs - (mean := outputs.mean(0, np.float64))) ** 2
        return mean, squares.mean(0), squares.std(0) / DRAWS**0.5


def case(nodes, std, tolerance):
    return [pytest.param(text, std, tolerance, id=text[-60:]) for text in nodes]


@pytest.mark.parametrize(
    ("nodes", "std", "tolerance"),
    [
        *case(EXACT, 1.0, 0),
        *case(CURVES, 0.5, 0.08),
        # Seven points follow a corner less well than a smooth bend.
        *case(["a = Add(x, row) h = HardSigmoid(a) y = Mul(h, a)"], 0.5, 0.15),
        *case(MAXIMA, 1.0, 0.12),
        # A maximum is skewed, and each of six rounds takes it for Gaussian.
        *case([GLOBAL_MAXIMUM], 1.0, 0.3),
        *case(FIRST_ORDER, 0.05, 0.03),
    ],
)
def test_moments_match_sampling_and_are_exact_without_noise(nodes, std, tolerance):
    converted = Converted(nodes)
    _, mean, variance = converted.moments(std)
    true_mean, true_variance, error = converted.sampled(std)
    rare = 1e-3 * true_variance.mean()  # Such as a ReLU that few of the draws switch on.
    assert (np.abs(variance - true_variance) <= 5 * error + tolerance * true_variance + rare).all()
    leeway = (5 / DRAWS**0.5 + tolerance) * np.sqrt(true_variance + rare)
    assert (np.abs(mean - true_mean) <= leeway).all()

    original, mean, variance = converted.moments(0)
    assert mean == pytest.approx(original, rel=1e-5, abs=1e-5)
    assert (variance <= 1e-12 * (1 + original**2)).all()

    if "Exp(" not in nodes:  # Whose true moments overflow.
        far = np.abs(IMAGE) if LIFTED in nodes else IMAGE
        for size, noise in ((1e4, 0), (1e4, 1e-6), (1, 1e3), (0, 0)):
            _, mean, variance = converted.moments(noise, size * far)
            assert np.isfinite(mean).all()
            assert ((variance >= 0) & (variance < np.inf)).all()


def test_attention_is_right_within_what_independence_allows():
    converted = Converted(ATTENTION)
    (original, mean, variance), (_, sampled, _) = converted.moments(0.02), converted.sampled(0.02)
    assert mean == pytest.approx(original, abs=1e-4)
    assert 0.67 < np.median(variance / sampled) < 1.5


def test_every_rule_has_a_case():
    text = " ".join(EXACT + CURVES + MAXIMA + FIRST_ORDER) + GLOBAL_MAXIMUM
    graph = networks.graph(f"(float[N] x) => (float[N] y) {{ {text} }}").graph
    assert conversion.RULES.keys() <= {node.op_type for node in graph.node}


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = LRN<size = 3>(x)", "LRN node 'y'.*no rule.*dropout=True in place of adf=True"),
        (HALVES + "y = Pow(a, b)", "Pow node 'y'.*depend on the image"),
    ],
)
def test_an_operator_without_a_rule_is_named(nodes, cause):
    with pytest.raises(ModelError, match=cause):
        Converted(nodes)
