"""Networks from timm, torchvision and Hugging Face, with their names and preprocessing."""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from PIL import Image
from torch import Tensor, nn

from demur.errors import ModelError
from demur.images.labels import Classes

Published = tuple[nn.Module, dict[str, Any], list[str] | None]
"""The network, the fields of its `Preprocessing`, and its class names if it has any."""


IMAGENET_CLASSES = 1000
# What torchvision sets when it loads its own weights, as fine-tuning did. No state dict shows it.
_AS_PRETRAINED = {
    "googlenet": {"transform_input": True, "aux_logits": False, "init_weights": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}


def imagenet() -> Classes:
    info = _library("timm").data.ImageNetInfo()
    return Classes(info.label_descriptions(), info.label_names())


def _from_timm(name: str, pretrained: bool) -> Published:
    timm = _library("timm")
    reference = name
    if Path(name).is_dir():
        reference = f"local-dir:{name}"
    elif "/" in name:
        reference = f"hf-hub:{name}"
    try:
        network = timm.create_model(reference, pretrained=pretrained)
    except Exception as error:
        raise ModelError(f"timm cannot load {name!r}: {error}") from None
    config = timm.data.resolve_model_data_config(network)
    channels, height, width = config["input_size"]
    preprocessing = {
        "size": (height, width),
        "colour": "grey" if channels == 1 else "rgb",
        "interpolation": config["interpolation"],
        "mean": config["mean"],
        "std": config["std"],
        "fit": {"center": "crop", "squash": "stretch", "border": "pad"}[config["crop_mode"]],
    }
    if preprocessing["fit"] != "pad":
        preprocessing["resize"] = int(max(height, width) / min(1, config["crop_pct"]))
    names = network.pretrained_cfg.get("label_names")
    if not names and (subset := timm.data.infer_imagenet_subset(network)):
        names = timm.data.ImageNetInfo(subset).label_descriptions()
    return network, preprocessing, names


def _from_torchvision(name: str, pretrained: bool) -> Published:
    models = _library("torchvision").models
    try:
        published = models.get_model_weights(name).DEFAULT
        network = (
            models.get_model(name, weights=published)
            if pretrained
            else models.get_model(name, **_AS_PRETRAINED.get(name, {}))
        )
    except Exception as error:
        raise ModelError(f"torchvision cannot load {name!r}: {error}") from None
    transform = published.transforms()
    preprocessing = {
        "size": transform.crop_size[0],
        "fit": "crop",
        "resize": transform.resize_size[0],
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    return network, preprocessing, list(published.meta["categories"])


def _from_hugging_face(name: str, _: bool) -> Published:
    transformers = _library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        classifies = any("Classification" in kind for kind in config.architectures or ())
        loader = (
            transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
        )
        network = loader.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
    except Exception as error:
        raise ModelError(f"transformers cannot load {name!r}: {error}") from None
    names = [config.id2label[index] for index in range(config.num_labels)] if classifies else None
    if names and names[0] == "LABEL_0":  # The library's placeholder.
        names = None
    output = "logits" if classifies else "pooler_output"
    return _OneOutput(network, output), _processing(processor.to_dict()), names


class _OneOutput(nn.Module):
    def __init__(self, network: nn.Module, output: str) -> None:
        super().__init__()
        self.network, self.output = network, output

    def forward(self, pixels: Tensor) -> Tensor:
        result: Tensor = self.network(pixel_values=pixels)[self.output]
        return result


def _processing(config: dict[str, Any]) -> dict[str, Any]:
    size, crop = config["size"], config.get("do_center_crop") and config["crop_size"]
    fields: dict[str, Any] = {
        "interpolation": Image.Resampling(config["resample"]).name.lower(),
        "scale": config["rescale_factor"] if config.get("do_rescale") else 1.0,
        "crop_rounds_down": True,
        "colour": "bgr" if config.get("do_flip_channel_order") else "rgb",
    }
    if config.get("do_normalize"):
        fields |= {"mean": config["image_mean"], "std": config["image_std"]}
    shorter = size.get("shortest_edge")
    if crop:
        fields |= {"size": (crop["height"], crop["width"]), "resize": shorter or size["height"]}
        return fields | {"fit": "crop" if shorter else "stretch"}
    if not shorter:
        return fields | {"size": (size["height"], size["width"])}
    if "crop_pct" in config and shorter >= 384:  # ConvNeXt's processor, which ResNets use too.
        return fields | {"size": shorter}
    return fields | {
        "size": shorter,
        "fit": "crop",
        "resize": int(shorter / config.get("crop_pct", 1)),
    }


HUBS = {"timm": _from_timm, "torchvision": _from_torchvision, "hf": _from_hugging_face}


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        wanted = " ".join(dict.fromkeys([name, "torchvision"]))
        raise ModelError(f"This needs the package {error.name}: pip install {wanted}") from None
