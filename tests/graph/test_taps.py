import numpy as np
import pytest

from demur.graph.editing import Nodes, cut
from demur.graph.inputs import with_pixel_input
from demur.graph.taps import find_taps
from demur.runtime.session import Session
from tests.networks import graph

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 28, 42, 1), np.uint8)


def tapped(body, **weights):
    model = graph(f"(float[N, 1, 28, 42] x) => (float[N, M] y) {{ {body} }}", **weights)
    model = with_pixel_input(model, (28, 42, 1), 1.0, 0.0, False)
    return model, find_taps(model, "y", IMAGES)


def kernel(outputs, inputs):
    return np.ones((outputs, inputs, 1, 1), np.float32)


def test_taps_lie_between_residual_blocks_and_spread_over_the_depth():
    blocks = " ".join(
        f"c{n} = Conv(b{n}, k) r{n} = Relu(c{n}) d{n} = Conv(r{n}, k) b{n + 1} = Add(b{n}, d{n})"
        for n in range(8)
    )
    body = f"b0 = Conv(x, stem) {blocks} y = GlobalAveragePool(b8)"
    _, taps = tapped(body, stem=kernel(64, 1), k=kernel(64, 64))
    assert [(tap.tensor, tap.width) for tap in taps[1:]] == [(f"b{n}", 64) for n in (2, 4, 6, 7)]


@pytest.mark.parametrize("channels_last", [False, True])
def test_narrow_maps_keep_a_grid_in_either_layout(channels_last):
    after = (
        "t = Transpose<perm = [0, 2, 3, 1]>(c) y = MatMul(t, m)"
        if channels_last
        else "y = Conv(c, k)"
    )
    weights = {"stem": kernel(50, 1), "k": kernel(2, 50), "m": kernel(50, 2)[..., 0, 0]}
    model, taps = tapped(f"c = Conv(x, stem) {after}", **weights)
    nodes = Nodes("test")
    outputs = [tap.pooled(nodes) for tap in taps]
    pooled = Session(cut(model, outputs, nodes.made).SerializeToString()).run(IMAGES)
    pixels, hidden = (pooled[name] for name in outputs)
    assert taps[1].channels_last == channels_last
    assert pixels == pytest.approx(IMAGES.reshape(3, 14, 2, 14, 3).mean((2, 4)).reshape(3, -1))
    quarters = IMAGES.reshape(3, 2, 14, 2, 21).mean((2, 4)).reshape(3, 4)
    assert hidden == pytest.approx(np.tile(quarters, 50))
