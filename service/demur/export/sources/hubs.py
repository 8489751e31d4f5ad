"""Networks from timm, torchvision and Hugging Face, with their names and preprocessing."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from demur.datasets.labels import Classes
from demur.errors import DemurError, ModelError
from demur.export.sources.processors import read_processor
from demur.export.sources.source import Source
from demur.export.sources.transforms import Transform, TransformTrial
from demur.images.preprocessing import Preprocessing

IMAGENET_CLASSES = 1000
# What torchvision sets when it loads its own weights, as fine-tuning did. No state dict shows it.
_AS_PRETRAINED = {
    "googlenet": {"transform_input": True, "aux_logits": False, "init_weights": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}


def imagenet() -> Classes:
    info = _library("timm").data.ImageNetInfo()
    return Classes(info.label_descriptions(), info.label_names())


def _from_timm(name: str, pretrained: bool) -> Source:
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
        **_timm_geometry(config),
    }
    names = _timm_names(network)
    if not names and (subset := timm.data.infer_imagenet_subset(network)):
        names = timm.data.ImageNetInfo(subset).label_descriptions()
    transform = timm.data.create_transform(**config)
    mode = "L" if channels == 1 else "RGB"
    source = Source(network, preprocessing, names)
    return _checked(source, lambda picture: transform(picture.convert(mode)))


def _timm_geometry(config: dict[str, Any]) -> dict[str, Any]:
    """What timm's transforms_imagenet_eval does."""
    _, height, width = config["input_size"]
    box = (int(height / config["crop_pct"]), int(width / config["crop_pct"]))
    if config["crop_mode"] == "border":
        fill = [round(255 * float(level)) for level in np.broadcast_to(config["mean"], 3)]
        return {"fit": "pad", "resize_box": box, "padding": tuple(fill)}
    fit = "stretch" if config["crop_mode"] == "squash" else "crop"
    if height == width <= box[0]:
        return {"fit": fit, "resize": box[0]}
    return {"fit": fit, "resize_box": box, "padding": (0, 0, 0)}


def _timm_names(network: Any) -> list[str] | None:
    """A dict is keyed by the outputs' numbers, as text, and may leave some of them out."""
    names = network.pretrained_cfg.get("label_names")
    if not isinstance(names, dict):
        return list(names) if names else None
    by_number = {str(number): name for number, name in names.items()}
    return [by_number.get(str(number), str(number)) for number in range(network.num_classes)]


def _from_torchvision(name: str, pretrained: bool) -> Source:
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
        "size": (transform.crop_size[0], transform.crop_size[-1]),
        "fit": "crop",
        "resize": transform.resize_size[0],
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    return _checked(Source(network, preprocessing, list(published.meta["categories"])), transform)


def _from_hugging_face(name: str, pretrained: bool) -> Source:
    transformers = _library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        classifies = any("Classification" in kind for kind in config.architectures or ())
        loader = (
            transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
        )
        network, loading = loader.from_pretrained(name, output_loading_info=True)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
    except Exception as error:
        raise ModelError(f"transformers cannot load {name!r}: {error}") from None
    names = [config.id2label[index] for index in range(config.num_labels)] if classifies else None
    if names and names[0] == "LABEL_0":  # The library's placeholder.
        names = None
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"

    def transform(picture: Image.Image) -> Tensor:
        pixels: Tensor = processor(picture.convert(mode), return_tensors="pt")["pixel_values"][0]
        return pixels

    try:
        preprocessing = read_processor(processor.to_dict(), transform)
    except Exception as error:  # Such as one that cuts pictures into patches.
        raise ModelError(
            f"The image processor of {name!r} does not make one plain image of a picture "
            f"({error}). Wrap the network in a module that takes a batch of images, and give that "
            "as module:callable."
        ) from error
    # Otherwise the user's weights follow, and they must be complete.
    missing = sorted(loading["missing_keys"]) if pretrained else []
    if classifies:
        module: nn.Module = _OneOutput(network, "logits")
    elif any(key.startswith("pooler.") for key in missing):
        module = _PooledTokens(network)
    else:
        module = _OneOutput(network, "pooler_output")
    if missing and _reads_any(module, missing, transform(Image.new("RGB", (256, 256), "grey"))):
        raise ModelError(
            f"The checkpoint {name!r} lacks {len(missing)} of the network's weights, such as "
            f"{missing[0]}, and transformers would make them up at random. Check `architectures` "
            "in its config.json, or give the trained weights with --weights."
        )
    problem_type = getattr(config, "problem_type", None) if classifies else None
    return _checked(Source(module, preprocessing, names, problem_type=problem_type), transform)


class _OneOutput(nn.Module):
    def __init__(self, network: nn.Module, output: str) -> None:
        super().__init__()
        self.network, self.output = network, output

    def forward(self, pixels: Tensor) -> Tensor:
        result: Tensor = self.network(pixel_values=pixels)[self.output]
        return result


class _PooledTokens(nn.Module):
    """For a transformer that was saved without a pooler: its class token, or its tokens' mean."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.has_class_token = any(key.endswith("cls_token") for key in network.state_dict())

    def forward(self, pixels: Tensor) -> Tensor:
        tokens: Tensor = self.network(pixel_values=pixels)["last_hidden_state"]
        return tokens[:, 0] if self.has_class_token else tokens.mean(1)


def _reads_any(module: Any, weights: list[str], pixels: Tensor) -> bool:
    """Whether the output depends on the named weights, which this spoils with NaN to find out."""
    state = module.network.state_dict()
    for name in weights:
        if state[name].is_floating_point():
            state[name].fill_(torch.nan)
    with torch.no_grad():
        return bool(module.eval()(pixels[None]).isnan().any())


def _checked(source: Source, transform: Transform) -> Source:
    """The source, marked with where its preprocessing departs from the author's transform."""
    fields = dict(source.preprocessing)
    height, width = fields.pop("size")
    try:
        preprocessing = Preprocessing(height, width, **fields)
        trial = TransformTrial(transform)
    except (DemurError, RuntimeError):  # The author's settings contradict each other.
        return replace(source, scaling_known=False, geometry_known=False)
    return replace(
        source,
        scaling_known=trial.has_same_scaling(preprocessing),
        geometry_known=trial.has_same_geometry(preprocessing),
    )


HUBS = {"timm": _from_timm, "torchvision": _from_torchvision, "hf": _from_hugging_face}


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        wanted = " ".join(dict.fromkeys([name, "torchvision"]))
        raise ModelError(f"This needs the package {error.name}: pip install {wanted}") from None
