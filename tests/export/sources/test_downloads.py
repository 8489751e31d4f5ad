"""What a download that went wrong leaves behind, wherever a model's file may be named."""

import io

import pytest
import safetensors.torch
import torch

from demur.errors import ModelError
from demur.export.sources.opening import open_model
from tests import networks

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def saved(**settings):
    buffer = io.BytesIO()
    torch.save(networks.mlp().state_dict(), buffer, **settings)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(POINTER, "Git LFS pointer"), (b"\n<!DOCTYPE html><html>", "web page"), (b"", "empty")],
)
@pytest.mark.parametrize("name", ["net.onnx", "net.pt2", "net.safetensors", "net.pth", "net.h5"])
def test_a_placeholder_is_named(content, cause, name, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        open_model(tmp_path / name)
    with pytest.raises(ModelError, match=cause):
        open_model(networks.mlp(), tmp_path / name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"Entry not found", "text in place of weights: 'Entry not found'. Download"),
        (b"/annex/objects/MD5E-s12345--4d7a.pth\n", "text in place of weights"),
        (bytes(5000), "cut off or damaged"),
    ],
    ids=["an error", "a pointer", "zeros"],
)
def test_other_placeholders_for_weights_are_named(content, cause, tmp_path):
    (tmp_path / "net.pth").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        open_model(networks.mlp(), tmp_path / "net.pth")


def test_a_link_to_nothing_is_named(tmp_path):
    (tmp_path / "net.onnx").symlink_to("blob")
    with pytest.raises(ModelError, match="link to blob, which does not exist"):
        open_model(tmp_path / "net.onnx")


@pytest.mark.parametrize("length", [5, 100, 50_000, -1])
@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_weights_that_are_cut_off_are_named(form, length, tmp_path):
    if form == "safetensors":
        whole = safetensors.torch.save(networks.mlp().state_dict())
    else:
        whole = saved(_use_new_zipfile_serialization=form == "zip")
    (tmp_path / f"weights.{form}").write_bytes(whole[:length])
    with pytest.raises(ModelError, match="cut off"):
        open_model(networks.mlp(), tmp_path / f"weights.{form}")
