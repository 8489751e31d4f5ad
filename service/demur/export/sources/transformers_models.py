"""Open a network from Hugging Face's transformers, with its class names and preprocessing."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from demur.errors import ModelError
from demur.export.sources.hubs import import_library
from demur.export.sources.processors import read_processor
from demur.export.sources.source import Source
from demur.export.sources.transforms import Transform, checked_against
from demur.system.spelling import option

_PLACEHOLDER_NAME = "LABEL_0"


class _OneOutput(nn.Module):
    """A wrapper that returns one of a network's named outputs."""

    def __init__(self, network: nn.Module, output: str) -> None:
        super().__init__()
        self.network = network
        self.output = output

    def forward(self, pixels: Tensor) -> Tensor:
        result: Tensor = self.network(pixel_values=pixels)[self.output]
        return result


class _PooledTokens(nn.Module):
    """A wrapper that returns a transformer's class token, or else the mean of its tokens."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.has_class_token = any(key.endswith("cls_token") for key in network.state_dict())

    def forward(self, pixels: Tensor) -> Tensor:
        tokens: Tensor = self.network(pixel_values=pixels)["last_hidden_state"]
        return tokens[:, 0] if self.has_class_token else tokens.mean(dim=1)


def open_transformers(name: str, pretrained: bool) -> Source:
    """Open a classifier or a backbone by its repository on the Hugging Face Hub, or its folder.

    Raises:
        ModelError: transformers is not installed or cannot load the network, its image processor
            does not give plain images, or the checkpoint lacks weights that the output needs.
    """
    transformers = import_library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        if _is_classifier(config):
            model_class = transformers.AutoModelForImageClassification
        else:
            model_class = transformers.AutoModel
        network, loading_info = model_class.from_pretrained(name, output_loading_info=True)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
    except Exception as error:
        raise ModelError(f"transformers cannot load {name!r}: {error}") from error

    transform = _as_transform(processor, config)
    try:
        preprocessing = read_processor(processor.to_dict(), transform)
    except Exception as error:  # Such as one that cuts pictures into patches.
        raise ModelError(
            f"The image processor of {name!r} does not make one plain image of a picture "
            f"({error}). Wrap the network in a module that takes a batch of images, and give that "
            "as module:callable."
        ) from error

    # Unless it is pretrained, the user's weights follow, and those must be complete.
    missing = sorted(loading_info["missing_keys"]) if pretrained else []
    module = _with_one_output(network, config, missing)
    if missing and _output_depends_on(missing, module, transform):
        raise ModelError(
            f"The checkpoint {name!r} lacks {len(missing)} of the network's weights, such as "
            f"{missing[0]}, and transformers would make them up at random. Check `architectures` "
            f"in its config.json, or give the trained weights with {option('weights')}."
        )

    if _is_classifier(config):
        problem_type = getattr(config, "problem_type", None)
        source = Source(module, preprocessing, _class_names(config), problem_type=problem_type)
    else:
        source = Source(module, preprocessing)
    return checked_against(transform, source)


def _is_classifier(config: Any) -> bool:
    architectures = config.architectures or ()
    return any("Classification" in architecture for architecture in architectures)


def _class_names(config: Any) -> list[str] | None:
    names = [config.id2label[index] for index in range(config.num_labels)]
    if names and names[0] == _PLACEHOLDER_NAME:
        return None
    return names


def _as_transform(processor: Any, config: Any) -> Transform:
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"

    def transform(picture: Image.Image) -> Any:
        batch = processor(picture.convert(mode), return_tensors="pt")
        return batch["pixel_values"][0]

    return transform


def _with_one_output(network: nn.Module, config: Any, missing: list[str]) -> nn.Module:
    """Wrap a network so that it returns a classifier's logits, or a backbone's features."""
    if _is_classifier(config):
        return _OneOutput(network, "logits")
    saved_without_pooler = any(key.startswith("pooler.") for key in missing)
    if saved_without_pooler:
        return _PooledTokens(network)
    return _OneOutput(network, "pooler_output")


def _output_depends_on(weights: list[str], module: Any, transform: Transform) -> bool:
    """Return whether the output depends on the named weights, which are left filled with NaN."""
    state = module.network.state_dict()
    for name in weights:
        if state[name].is_floating_point():
            state[name].fill_(torch.nan)
    pixels = transform(Image.new("RGB", (256, 256), "grey"))
    with torch.no_grad():
        output = module.eval()(pixels.unsqueeze(0))
    return bool(output.isnan().any())
