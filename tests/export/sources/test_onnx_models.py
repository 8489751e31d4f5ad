"""ONNX files as hubs, caches and old exporters leave them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from demur.errors import ModelError
from demur.export.sources.opening import open_model
from demur.export.sources.source import check_size
from tests.networks import graph

W = np.arange(48, dtype=np.float32).reshape(16, 3)
TEXT = "(float[N, 1, 4, 4] x) => (float[N, 3] y) { f = Flatten(x) y = MatMul(f, w) }"


def save_in_two_files(folder):
    folder.mkdir()
    settings = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    onnx.save(graph(TEXT, w=W), folder / "net.onnx", **settings)
    return folder / "net.onnx"


def weights_of(path):
    (tensor,) = open_model(path).network.graph.initializer
    return numpy_helper.to_array(tensor)


def test_both_files_may_be_links_into_a_cache(tmp_path):
    save_in_two_files(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name, blob in [("net.onnx", "a1"), ("net.data", "b2")]:
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert np.array_equal(weights_of(tmp_path / "snapshot/net.onnx"), W)


@pytest.mark.parametrize("by_link", [True, False])
def test_weights_outside_the_models_folder_are_not_read(by_link, tmp_path):
    path = save_in_two_files(tmp_path / "model")
    (tmp_path / "model/net.data").rename(tmp_path / "other")
    if by_link:
        (tmp_path / "model/net.data").symlink_to("../other")
    else:
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = "../other"
        path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="leads out of the model's folder"):
        open_model(path)


def test_a_weights_file_that_is_cut_off_or_missing_is_named(tmp_path):
    path = save_in_two_files(tmp_path / "model")
    (tmp_path / "model/net.data").write_bytes(W.tobytes()[:100])
    with pytest.raises(ModelError, match=r"net\.data is cut off"):
        open_model(path)
    (tmp_path / "model/net.data").unlink()
    with pytest.raises(ModelError, match=r"net\.data, which does not exist"):
        open_model(path)


def test_a_file_that_is_cut_off_anywhere_is_refused(tmp_path):
    whole = graph(TEXT, w=W).SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "net.onnx").write_bytes(whole[:length])
        with pytest.raises(ModelError, match="cut off"):
            open_model(tmp_path / "net.onnx")


def test_an_old_file_whose_weights_are_not_inputs_is_upgraded(tmp_path):
    model = graph(TEXT, 6, w=W)
    model.ir_version = 3
    onnx.save(model, tmp_path / "net.onnx")
    assert open_model(tmp_path / "net.onnx").network.opset_import[0].version == 7


def test_weights_of_two_gigabytes_are_refused():
    with pytest.raises(ModelError, match=r"2\.5 GB"):
        check_size(5 * 2**29)
