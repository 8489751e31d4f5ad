"""Say how to convert a model that is in a format which cannot be opened."""

import shlex
import zipfile
from pathlib import Path

from demur.export.sources.checkpoints import pickled_classes
from demur.system.spelling import option

# Only Keras 2 writes this key. Keras 3 cannot load many such files, Teachable Machine's among them.
_KERAS_2_MARK = b'"batch_input_shape"'


def conversion_advice(path: Path) -> str:
    """Return what to do with a file or folder that is neither ONNX nor an exported program."""
    if path.is_dir():
        return _folder_advice(path)
    suffix = path.suffix.lower()
    if suffix in (".keras", ".h5", ".hdf5"):
        return _keras_advice(path)
    if suffix == ".tflite":
        return _tf2onnx_advice("TensorFlow Lite model", "--tflite", path)
    if path.name == "saved_model.pb":
        return _folder_advice(path.parent)
    if suffix == ".zip":
        return f"{path} is an archive: unpack it, and give the model that is inside."
    if any(name.startswith("ultralytics.") for name in pickled_classes(path)):
        model = shlex.quote(str(path))
        return f"Convert the YOLO model to ONNX first: yolo export model={model} format=onnx"
    if _is_torchscript(path):
        script = (
            f"import torch; torch.onnx.export(torch.jit.load({str(path)!r}), "
            f"torch.zeros(1, 3, 224, 224), {str(path.with_suffix('.onnx'))!r}, dynamo=False)"
        )
        return (
            f'Convert the TorchScript model to ONNX first, at its input size: python -c "{script}"'
        )
    return (
        f"{path} is neither an .onnx nor a .pt2 file. For PyTorch weights, name the network as "
        "timm:NAME, torchvision:NAME, hf:NAME or module:callable, with "
        f"{option('weights', str(path))}."
    )


def _folder_advice(folder: Path) -> str:
    if (folder / "saved_model.pb").exists():
        return _tf2onnx_advice("SavedModel", "--saved-model", folder)
    graphs = sorted(folder.glob("*.onnx"))
    if graphs and not (folder / "config.json").exists():
        return f"{folder} is a folder: name the file in it, as in {graphs[0]}"
    return (
        f"{folder} is a folder: name the library that saved it, as in hf:{folder} or timm:{folder}"
    )


def _keras_advice(path: Path) -> str:
    model = repr(str(path))
    output = repr(str(path.with_suffix(".onnx")))
    if _KERAS_2_MARK in path.read_bytes():
        packages = "tensorflow tf-keras tf2onnx"
        script = (
            "import tensorflow as tf, tf_keras, tf2onnx; "
            f"m = tf_keras.models.load_model({model}, compile=False); "
            "tf2onnx.convert.from_function("
            f"tf.function(m), [tf.TensorSpec(m.input_shape)], output_path={output})"
        )
    else:
        packages = "tensorflow tf2onnx"
        script = (
            f"import keras; m = keras.saving.load_model({model}, compile=False); "
            "m(keras.ops.zeros((1, *m.input_shape[1:]))); "  # It must have run once.
            f"m.export({output}, format='onnx')"
        )
    return f'Convert the Keras model to ONNX first: pip install {packages} && python -c "{script}"'


def _tf2onnx_advice(kind: str, flag: str, path: Path) -> str:
    output = path.resolve().with_suffix(".onnx")
    arguments = shlex.join([flag, str(path), "--output", str(output)])
    return (
        f"Convert the {kind} to ONNX first: pip install tensorflow tf2onnx && "
        f"python -m tf2onnx.convert {arguments}"
    )


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
