"""Export and serve published and fine-tuned networks, and compare with their own pipelines."""

import argparse
import csv
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from PIL import Image

import demur
from benchmarks.datasets import BUILD, data_folder
from benchmarks.servers import serving
from demur.datasets.example import Example
from demur.datasets.sets import open_set

FOLDER = BUILD / "models"
ServedModel = Callable[[list[Image.Image]], torch.Tensor]
Case = tuple[str, list[object], ServedModel]


def pipeline(network: torch.nn.Module, transform: Callable) -> ServedModel:
    return lambda images: network(torch.stack(list(map(transform, images))))


def from_timm(name: str) -> tuple[torch.nn.Module, ServedModel]:
    network = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(network)
    return network, pipeline(network, timm.data.create_transform(**config))


def from_hf(name: str) -> tuple[torch.nn.Module, ServedModel]:
    network = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return network, lambda images: network(**processor(images, return_tensors="pt")).logits


def pictures(examples: list[Example]) -> list[Image.Image]:
    return [Image.open(example.source).convert("RGB") for example in examples]


def fine_tune(network: torch.nn.Module, head: torch.nn.Linear, run: ServedModel) -> None:
    """Keep imagenette's ten rows of the head, and train every layer for a few steps."""
    with (data_folder() / "imagenette/classes.csv").open() as file:
        classes = sorted(csv.DictReader(file), key=lambda row: row["wnid"])
    rows = [int(row["class_index"]) for row in classes]
    head.weight, head.bias = (
        torch.nn.Parameter(x.detach()[rows]) for x in (head.weight, head.bias)
    )
    optimiser = torch.optim.Adam(network.parameters(), 1e-5)
    training = open_set(data_folder() / "imagenette/train")
    for step in range(3):
        optimiser.zero_grad()
        logits = run(pictures(training[step::150]))
        torch.nn.functional.cross_entropy(logits, torch.arange(10)).backward()
        optimiser.step()


def published() -> Iterator[Case]:
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        yield f"timm:{name}", [], from_timm(name)[1]
    for name in ("microsoft/resnet-50", "google/vit-base-patch16-224"):
        yield f"hf:{name}", [], from_hf(name)[1]


def fine_tuned() -> Iterator[Case]:
    network, run = from_timm("resnet18.a1_in1k")
    fine_tune(network, network.fc, run)
    state = network.state_dict()
    safetensors.torch.save_file(state, FOLDER / "tuned.safetensors")
    yield "timm:resnet18.a1_in1k", ["--weights", FOLDER / "tuned.safetensors"], run

    twin = torchvision.models.resnet18(num_classes=10).eval()
    twin.load_state_dict(state)
    run = pipeline(twin, torchvision.models.ResNet18_Weights.DEFAULT.transforms())
    torch.save(state, FOLDER / "tuned.pth")
    yield "torchvision:resnet18", ["--weights", FOLDER / "tuned.pth"], run

    lightning = {"epoch": 1, "state_dict": {f"model.{key}": value for key, value in state.items()}}
    torch.save(lightning, FOLDER / "tuned.ckpt")
    options = "--size 224 --resize 256 --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225"
    yield "torchvision.models:resnet18", ["--weights", FOLDER / "tuned.ckpt", *options.split()], run

    network, run = from_hf("microsoft/resnet-50")
    fine_tune(network, network.classifier[1], run)
    network.config.num_labels = 10
    network.save_pretrained(FOLDER / "tuned")
    transformers.AutoImageProcessor.from_pretrained("microsoft/resnet-50").save_pretrained(
        FOLDER / "tuned"
    )
    yield f"hf:{FOLDER / 'tuned'}", [], run


def write_table(examples: list[Example], file: Path) -> Path:
    with file.open("w", newline="") as table:
        csv.writer(table).writerows((e.source.resolve(), e.label) for e in examples)
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the models to run")
    only = parser.parse_args().only
    FOLDER.mkdir(parents=True, exist_ok=True)
    # Agreement does not depend on the size of the set that fits and calibrates.
    data = write_table(open_set(data_folder() / "imagenette/train")[::10], FOLDER / "train.csv")
    photos = open_set(data_folder() / "imagenette/val")
    for cases in (published, fine_tuned):
        for model, options, run in cases():
            if only not in model:
                continue
            bundle = FOLDER / "bundle"
            export = ["export", model, "--data", data, "--unseen", "--out", bundle, *options]
            command = [sys.executable, "-m", "demur", *map(str, export)]
            if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
                sys.exit(result.stderr)
            with serving(bundle) as server:
                answers = demur.Client(server.url).predict_many([photo.source for photo in photos])
                served = [answer["class_index"] for answer in answers]
            with torch.inference_mode():
                parts = (photos[start : start + 10] for start in range(0, len(photos), 10))
                own = torch.cat([run(pictures(part)).argmax(1) for part in parts]).numpy()
            agreed = np.sum(own == served)
            print(f"{cases.__name__:<12}{model:<34}{agreed} of {len(photos)} agree", flush=True)


if __name__ == "__main__":
    main()
