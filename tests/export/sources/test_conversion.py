import numpy as np
import pytest
import torch
from torch import nn

from demur.export.sources.conversion import convert_module
from demur.runtime.session import Session


class ClampedLinear(nn.Linear):
    """As in Gemma's image tower, where three of these read one tensor."""

    def __init__(self, bound):
        super().__init__(4, 4)
        self.register_buffer("low", torch.tensor(-bound))
        self.register_buffer("high", torch.tensor(bound))

    def forward(self, inputs):
        return super().forward(torch.clamp(inputs, self.low, self.high))


class Clamping(nn.ModuleList):
    def forward(self, images):
        shared = 2 * images.flatten(1)
        return sum(layer(shared) for layer in self)


def test_a_tensor_that_is_clamped_several_times():
    network = Clamping([ClampedLinear(bound) for bound in (0.2, 0.5, 0.9)])
    model, module = convert_module(network, (2, 2), [1], frames=1)
    images = np.random.default_rng(0).random((3, 1, 2, 2), np.float32)
    (found,) = Session(model.SerializeToString()).run(images).values()
    assert found == pytest.approx(module(torch.from_numpy(images)).numpy(), abs=1e-5)


def test_attention_over_windows_which_has_five_axes():
    attention = pytest.importorskip("timm.models.hiera").MaskUnitAttention(
        dim=4, dim_out=4, heads=2, window_size=2, use_mask_unit_attn=True
    )
    model, _ = convert_module(nn.Sequential(nn.Flatten(1, 2), attention), (4, 4), [1], frames=1)
    images = np.random.default_rng(0).random((3, 1, 4, 4), np.float32)
    (found,) = Session(model.SerializeToString()).run(images).values()
    assert found == pytest.approx(
        attention(torch.from_numpy(images[:, 0])).detach().numpy(), abs=1e-5
    )
