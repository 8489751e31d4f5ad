"""demur's answer from a FastAPI handler as the tutorials write one: a request at a time."""

import io
import os

import numpy as np
import onnxruntime
import torch
from demur.classifier import activations
from fastapi import FastAPI, UploadFile
from PIL import Image

import demur
from demur.bundle.serialisation import from_arrays
from demur.uncertainty.ood.score import OODScore, p_values

bundle = demur.read_bundle(os.environ["BUNDLE"])
manifest = bundle.manifest
sampling, thresholds = manifest.sampling, manifest.thresholds
arrays = {name: torch.from_numpy(array) for name, array in bundle.arrays.items()}
vectors = arrays["blocks.eigenvectors"].transpose(0, 1)
covariance = (
    vectors / (arrays["blocks.eigenvalues"] + sampling.prior_precision)[:, None] @ vectors.mT
)
covariance = sampling.scale * covariance.float()
novelty = from_arrays(OODScore, "novelty", bundle.arrays, torch.device("cpu"))

session = onnxruntime.InferenceSession(bundle.graph)
app = FastAPI()


@torch.inference_mode()
def classify(data: bytes) -> dict[str, object]:
    height, width, _ = manifest.input.shape
    image = Image.open(io.BytesIO(data)).convert("L").resize((width, height))
    outputs = session.run(None, {"demur/pixels": np.asarray(image)[None, ..., None]})
    seen = activations(outputs, arrays["weights"])
    familiarity = p_values(bundle.arrays["reference"], novelty.strangeness(seen).numpy())[0]
    phi = torch.cat([seen.features[0], torch.ones(1)])
    mean, variance = seen.logits[0], covariance @ phi @ phi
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
