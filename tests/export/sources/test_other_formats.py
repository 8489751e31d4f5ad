"""The commands that convert other frameworks' files."""

import pytest

from demur.errors import ModelError
from demur.export.sources.opening import open_model


@pytest.mark.parametrize(
    ("name", "content", "command"),
    [
        ("keras_model.h5", b'{"batch_input_shape": []}', r"tf-keras.*tf_keras\.models\.load_model"),
        ("net.h5", b'{"batch_shape": []}', r"keras\.saving\.load_model"),
        ("model_unquant.tflite", b"TFL3", r"--tflite \S+ --output \S+model_unquant\.onnx"),
        ("saved_model.pb", b"graph", r"tf2onnx\.convert --saved-model"),
    ],
)
def test_tensorflows_files_get_the_command_for_their_kind(name, content, command, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=command):
        open_model(tmp_path / name)
