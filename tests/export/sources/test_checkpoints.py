import argparse
import sys
from pathlib import Path
from types import ModuleType

import pytest
import safetensors.torch
import torch
from torch import nn

from demur.errors import ModelError
from demur.export.sources.opening import open_model

STATE = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 3)).state_dict()


def under(prefix):
    return {prefix + name: tensor for name, tensor in STATE.items()}


def loaded(content, folder):
    torch.save(content, folder / "weights.ckpt")
    return open_model("tests.networks:mlp", folder / "weights.ckpt").network.state_dict()


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        under("module."),
        under("_orig_mod."),
        STATE | {"criterion.weight": torch.ones(3)},
        {
            "epoch": 3,
            "model_state_dict": STATE,
            "optimizer": {"state": {0: {"step": torch.ones(1)}}},
        },
        {
            "state_dict": under("model.") | {"loss.weight": torch.ones(3)},
            "hyper_parameters": {"options": argparse.Namespace(rate=0.1, data=Path("here"))},
            "pytorch-lightning_version": "2.5.0",
        },
    ],
    ids=["plain", "parallel", "compiled", "with a loss", "training loop", "Lightning"],
)
def test_checkpoints_load_with_their_own_class_count(content, tmp_path):
    torch.testing.assert_close(loaded(content, tmp_path), STATE)


def test_safetensors(tmp_path):
    safetensors.torch.save_file(STATE, tmp_path / "w.safetensors")
    network = open_model("tests/networks.py:mlp", tmp_path / "w.safetensors").network
    torch.testing.assert_close(network.state_dict(), STATE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({k: v for k, v in STATE.items() if k != "3.bias"}, "Missing.*3.bias"),
        (STATE | {"5.weight": torch.ones(1)}, "Unexpected.*5.weight"),
        (STATE | {"1.weight": torch.ones(32, 100)}, "size mismatch for 1.weight"),
        ({"model": STATE, "ema": STATE}, r"under model\. and ema\."),
        (nn.Linear(2, 2), "whole pickled model"),
    ],
)
def test_loading_is_strict(content, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        loaded(content, tmp_path)


def test_code_in_a_checkpoint_never_runs(tmp_path):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.testing.assert_close(loaded({"model": STATE, "extra": Toucher()}, tmp_path), STATE)
    assert not (tmp_path / "touched").exists()


def test_other_frameworks_files_get_the_command_that_converts_them(tmp_path, monkeypatch):
    module = ModuleType("ultralytics.nn.tasks")
    module.Model = type("Model", (), {"__module__": module.__name__})
    for name in ("ultralytics", "ultralytics.nn", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    torch.save({"model": module.Model()}, tmp_path / "best.pt")
    (tmp_path / "net.keras").write_bytes(b"weights")
    with pytest.raises(ModelError, match=r"yolo export model=\S+best.pt format=onnx"):
        open_model(tmp_path / "best.pt")
    with pytest.raises(ModelError, match=r"keras.*export\(.*net.onnx', format='onnx'"):
        open_model(tmp_path / "net.keras")


@pytest.mark.parametrize(("hub", "package"), [("timm", "timm"), ("hf", "transformers")])
def test_a_missing_extra_is_named_with_its_install_command(hub, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModelError, match=f"pip install {package}"):
        open_model(f"{hub}:anything")
