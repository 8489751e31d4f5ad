import numpy as np
import pytest

from demur.graph.attention import without_idle_masks
from demur.graph.editing import probe
from tests import networks

IMAGES = np.random.default_rng(0).integers(0, 4, (2, 3, 3), np.uint8)


@pytest.mark.parametrize(
    ("mask", "left"),
    [
        ([0, 0, 0], {"Cast", "MatMul", "Softmax"}),
        ([0, 1.5, 0], {"Cast", "MatMul", "Softmax", "Add", "IsNaN", "Where"}),
        ([-np.inf] * 3, {"Cast", "MatMul", "Softmax", "Add", "IsNaN", "Where"}),
    ],
)
def test_only_a_mask_that_hides_nothing_is_dropped(mask, left):
    model = networks.graph(
        """(uint8[N, 3, 3] pixels) => (float[N, 3, 3] y) {
            x = Cast<to = 1>(pixels)
            scores = MatMul(x, x)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            empty = IsNaN(weights)
            guarded = Where(empty, zero, weights)
            y = MatMul(guarded, x)
        }""",
        mask=np.array(mask, np.float32),
        zero=np.float32(0),
    )
    plain = without_idle_masks(model, IMAGES)
    assert {node.op_type for node in plain.graph.node} == left
    assert np.array_equal(probe(plain, ["y"], IMAGES), probe(model, ["y"], IMAGES))
