"""demur's answer from a FastAPI handler as the tutorials write one: a request at a time."""

import io
import os

import numpy as np
import onnxruntime
import torch
from fastapi import FastAPI, UploadFile
from PIL import Image

import demur
from demur.runtime.devices import CPU, to_device

bundle = demur.read_bundle(os.environ["BUNDLE"])
manifest = bundle.manifest
sampling = manifest.sampling
thresholds = manifest.thresholds
weights = bundle.state.posterior.weights[0]
blocks = bundle.state.posterior.last
vectors = blocks.eigenvectors.transpose(0, 1)
covariance = vectors / (blocks.eigenvalues + sampling.prior_precision)[:, None] @ vectors.mT
covariance = sampling.scale * covariance.float()
detector = to_device(bundle.state.detector, CPU)

session = onnxruntime.InferenceSession(bundle.graph)
app = FastAPI()


@torch.inference_mode()
def classify(data: bytes) -> dict[str, object]:
    height, width, _ = manifest.input.shape
    image = Image.open(io.BytesIO(data)).convert("L").resize((width, height))
    names = manifest.layout.output_names
    values = session.run(names, {"demur/pixels": np.asarray(image)[None, ..., None]})
    output = manifest.layout.read(dict(zip(names, values, strict=True)))
    (familiarity,) = detector.test(output).familiarity
    phi = torch.cat([output.features[0], torch.ones(1)])
    mean = weights @ phi
    variance = covariance @ phi @ phi
    logits = mean + variance.sqrt() * torch.randn(sampling.samples, len(mean))
    pmf = (logits / sampling.temperature).softmax(1).mean(0)
    return {
        "class": manifest.labels[int(pmf.argmax())],
        "pmf": pmf.tolist(),
        "familiarity": float(familiarity),
        "outlier": bool(pmf.max() < thresholds.confidence or familiarity <= thresholds.familiarity),
    }


@app.post("/predict")
def predict_from_form(file: UploadFile) -> dict[str, object]:
    return classify(file.file.read())
