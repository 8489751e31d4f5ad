"""Run the commands that are printed for other frameworks' files, with the real converters.

Those are large, so they are kept in an environment of their own, which DEMUR_CONVERTERS names.
"""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from demur.datasets.example import Example
from demur.errors import ModelError
from demur.export.backbone.splitting import split_network
from demur.export.sources.opening import open_model
from demur.uncertainty.laplace.posterior import linear

# Each program saves a model, and its own probabilities for image.png.
KERAS = """
import numpy as np, tensorflow as tf, {library} as keras
from PIL import Image
layers = keras.layers
trunk = keras.Sequential([keras.Input((32, 32, 3)), layers.Conv2D(4, 3), layers.AvgPool2D(30)])
model = keras.Sequential([keras.Input((32, 32, 3)), trunk, layers.Flatten()])
model.add(layers.Dense(3, activation="softmax"))
np.save("expected.npy", model(np.array([Image.open("image.png")], "float32") / 255)[0])
{save}
"""
TFLITE = "open('net.tflite', 'wb').write(tf.lite.TFLiteConverter.from_keras_model(model).convert())"
YOLO = """
import numpy as np, torch, ultralytics
model = ultralytics.YOLO("yolo11n-cls.yaml")
for layer in model.model.modules():
    if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
        torch.nn.init.kaiming_normal_(layer.weight)
torch.save({"model": model.model, "train_args": {"task": "classify", "imgsz": 32}}, "best.pt")
np.save("expected.npy", ultralytics.YOLO("best.pt")("image.png")[0].probs.data)
"""
PROGRAMS = {
    # As Teachable Machine's is, this is a Keras 2 file of nested models.
    "keras_model.h5": KERAS.format(library="tf_keras", save="model.save('keras_model.h5')"),
    "net.keras": KERAS.format(library="keras", save="model.save('net.keras')"),
    "net.tflite": KERAS.format(library="tf_keras", save=TFLITE),
    "net": KERAS.format(library="tf_keras", save="model.save('net')"),
    "best.pt": YOLO,
}


@pytest.fixture
def shell(tmp_path, monkeypatch):
    if "DEMUR_CONVERTERS" not in os.environ:
        pytest.skip("set DEMUR_CONVERTERS to an environment with the converters")
    programs = Path(os.environ["DEMUR_CONVERTERS"], "bin").absolute()
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return lambda command: subprocess.run(command, shell=True, check=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_printed_command_gives_the_frameworks_own_probabilities(shell, name):
    image = np.random.default_rng(0).integers(0, (256, 90, 30), (32, 32, 3), np.uint8)
    Image.fromarray(image).save("image.png")
    Path("save.py").write_text(PROGRAMS[name])
    shell("python save.py")

    with pytest.raises(ModelError, match="to ONNX first") as refusal:
        open_model(name)
    shell(re.search(r"first: (pip install .*? && )?(.*)", str(refusal.value))[2])

    examples = [Example("", Path("image.png"))]
    network = split_network(open_model(Path(name).with_suffix(".onnx")), examples, {})
    images = network.backbone.extractor(torch.device("cpu")).extract(examples, "Trying")
    logits = linear(images.output.features, torch.from_numpy(network.weights[0]))
    assert logits.softmax(1)[0].numpy() == pytest.approx(np.load("expected.npy"), abs=1e-4)
