import onnx
import pytest
import torch
from torch import nn

from demur.export.sources.conversion_cache import converted_once

EXAMPLE = torch.zeros(2, 5, 8)


@pytest.fixture
def is_converted(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMUR_CACHE_DIR", str(tmp_path))

    def is_converted(module, example=EXAMPLE):
        calls = []

        def convert():
            calls.append(module)
            return onnx.ModelProto(doc_string="converted")

        assert converted_once(module.eval(), example, convert).doc_string == "converted"
        return bool(calls)

    return is_converted


def layer(heads=2, seed=0):
    torch.manual_seed(seed)
    return nn.TransformerEncoderLayer(8, heads, 16, batch_first=True).requires_grad_(False)


def test_a_librarys_network_is_converted_once_for_each_form(is_converted):
    assert is_converted(layer())
    assert not is_converted(layer())
    assert is_converted(layer(seed=1))
    assert is_converted(layer(), torch.zeros(2, 6, 8))
    assert repr(layer(heads=4)) == repr(layer())
    assert is_converted(layer(heads=4))


def test_the_users_own_code_is_always_converted(is_converted):
    class Own(nn.Identity):
        pass

    assert is_converted(nn.Sequential(Own()))
    assert is_converted(nn.Sequential(Own()))
