"""What the peers serve. Each part is set to the quickest of its library's choices."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from laplace import Laplace
from PIL import Image
from pytorch_ood.detector import Mahalanobis
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from demur.images.preprocessing import Preprocessing
from demur.runtime.openvino import OpenVINOSession

PLAIN, LAPLACE, BOTH = "no uncertainty", "laplace-torch", "laplace-torch + pytorch-ood"
DRAFTED = "no uncertainty, Pillow's draft"
ON_OPENVINO = "no uncertainty, OpenVINO"
_SAMPLES = 1000


def fit_laplace(network: nn.Module, images: Tensor, labels: Tensor, structure: str) -> Laplace:
    laplace = Laplace(copy.deepcopy(network), "classification", "last_layer", structure)
    laplace.fit(DataLoader(TensorDataset(images, labels), batch_size=1024))
    return laplace


def save_plain(network: nn.Module, reading: Preprocessing, folder: Path) -> None:
    example, batch = torch.zeros(2, reading.channels, reading.height, reading.width), {0: "batch"}
    program = torch.onnx.export(network, (example,), dynamic_shapes=[batch], verbose=False)
    (folder / "preprocessing.pickle").write_bytes(pickle.dumps(reading))
    program.save(folder / "plain.onnx", external_data=False)


def save_uncertain(network: nn.Sequential, images: Tensor, labels: Tensor, folder: Path) -> None:
    with torch.no_grad():
        detector = Mahalanobis(None).fit_features(network[:-1](images), labels)
    posteriors = {s: fit_laplace(network, images, labels, s).state_dict() for s in ("diag", "kron")}
    torch.save((network, posteriors, detector), folder / "uncertain.pt")


class Rival:
    """In one process, on one thread: a file's bytes to a row, and a batch of rows to answers."""

    def __init__(self, kind: str, folder: Path, batched: bool) -> None:
        torch.set_num_threads(1)
        self._kind = kind
        self._reading = pickle.loads((folder / "preprocessing.pickle").read_bytes())
        self._gain, self._offset = (np.float32(x)[:, None, None] for x in self._reading.affine)
        if kind == ON_OPENVINO:
            self._openvino = OpenVINOSession((folder / "plain.onnx").read_bytes(), threads=1)
            return
        if kind in (PLAIN, DRAFTED):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self._session = onnxruntime.InferenceSession(folder / "plain.onnx", options)
            self._input = self._session.get_inputs()[0].name
            return
        network, posteriors, self._detector = torch.load(
            folder / "uncertain.pt", weights_only=False
        )
        structure = "diag" if batched else "kron"
        self._laplace = Laplace(network, "classification", "last_layer", structure)
        self._laplace.load_state_dict(posteriors[structure])
        # So that the detector needs no second pass through the network.
        self._laplace.model.last_layer.register_forward_pre_hook(self._keep_features)

    def decode(self, file: bytes) -> np.ndarray:
        reading, image = self._reading, Image.open(io.BytesIO(file))
        mode = "L" if reading.colour == "grey" else "RGB"
        if self._kind == DRAFTED:
            image.draft(mode, (reading.resize, reading.resize))
        image = image if image.mode == mode else image.convert(mode)
        size, box = (reading.width, reading.height), None
        if reading.resize:
            side = min(image.size) * reading.width / reading.resize
            box = [(length + sign * side) / 2 for sign in (-1, 1) for length in image.size]
        image = image.resize(size, Image.Resampling[reading.interpolation.upper()], box)
        return np.atleast_3d(image).transpose(2, 0, 1)

    @torch.inference_mode()
    def answer(self, rows: list[np.ndarray]) -> list[dict[str, object]]:
        images = np.array(rows) * self._gain + self._offset
        if self._kind == ON_OPENVINO:
            logits, *_ = self._openvino.run(images).values()
            return [{"class_index": index} for index in logits.argmax(1).tolist()]
        if self._kind in (PLAIN, DRAFTED):
            logits = self._session.run(None, {self._input: images})[0]
            return [{"class_index": index} for index in logits.argmax(1).tolist()]
        pmfs = self._laplace(
            torch.from_numpy(images), link_approx="mc", n_samples=_SAMPLES, diagonal_output=True
        )
        columns = {"class_index": pmfs.argmax(1).tolist(), "pmf": pmfs.tolist()}
        if self._kind == BOTH:
            columns["novelty"] = self._detector.predict_features(self._features).tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _keep_features(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        (self._features,) = inputs
