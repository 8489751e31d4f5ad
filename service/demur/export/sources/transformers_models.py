"""Open a network from Hugging Face's transformers, with its class names and preprocessing."""

import re
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from demur.errors import ModelError
from demur.export.sources.checkpoints import StateDict, matching_state, misfit_error, read_tensors
from demur.export.sources.downloads import check_weights_in
from demur.export.sources.hubs import import_library
from demur.export.sources.processors import read_processor
from demur.export.sources.source import Source
from demur.export.sources.timm_models import open_timm
from demur.export.sources.transforms import Transform, checked_against
from demur.system.spelling import option

_PLACEHOLDER_NAME = re.compile(r"LABEL_\d+")
_CLASSIFIER_KEY = re.compile(r"(^|\.)classifier\.")


class _Logits(nn.Module):
    """A wrapper that returns a classifier's logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        # They come first, and not every family calls them "logits".
        logits: Tensor = self.network(pixel_values=pixels)[0]
        return logits


class _PooledFeatures(nn.Module):
    """A wrapper that returns a backbone's pooled features, or those of CLIP's image tower.

    Without a trained pooler, they are the class token, or else the mean over all positions.
    """

    def __init__(self, network: nn.Module, missing: list[str]) -> None:
        super().__init__()
        self.network = network
        self.lacks_pooler = any(key.startswith("pooler.") for key in missing)
        self.has_class_token = any(key.endswith("cls_token") for key in network.state_dict())

    def forward(self, pixels: Tensor) -> Tensor:
        tower: Any = getattr(self.network, "vision_model", self.network)
        outputs: dict[str, Tensor] = tower(pixel_values=pixels)
        if "pooler_output" in outputs and not self.lacks_pooler:
            return outputs["pooler_output"].flatten(1)
        hidden = outputs["last_hidden_state"]
        if hidden.ndim == 4:
            return hidden.mean(dim=(2, 3))
        return hidden[:, 0] if self.has_class_token else hidden.mean(dim=1)


def open_transformers(name: str, weights: Path | None) -> Source:
    """Open a classifier or a backbone by its repository on the Hugging Face Hub, or its folder.

    Args:
        name: The repository or the folder.
        weights: A checkpoint to load in place of the published weights.

    Raises:
        ModelError: transformers is not installed or cannot load the network, its image processor
            does not give plain images, or the checkpoint lacks weights that the output needs.
    """
    transformers = import_library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except Exception as error:
        raise _load_error(name, error) from error
    if config.model_type == "timm_wrapper" and not config.architectures:  # timm saved it.
        return open_timm(name, weights)

    if weights is None:
        network, missing = _published_network(name, config)
    else:
        network, missing = _retrained_network(name, config, weights)
    transform, preprocessing = _image_processor(name, config)
    is_classifier = _is_classifier([type(network).__name__])
    module = _Logits(network) if is_classifier else _PooledFeatures(network, missing)

    if missing and _output_depends_on(missing, module, transform):
        if weights is not None:
            raise misfit_error(weights, f"It lacks {len(missing)}, such as {missing[0]}.")
        raise ModelError(
            f"The checkpoint {name!r} lacks {len(missing)} of the network's weights, such as "
            f"{missing[0]}, and transformers would make them up at random. Check `architectures` "
            f"in its config.json, or give the trained weights with {option('weights')}."
        )

    if is_classifier:
        names = _class_names(network.config)
        problem_type = getattr(network.config, "problem_type", None)
        source = Source(module, preprocessing, names, problem_type=problem_type, output="logits")
    else:
        source = Source(module, preprocessing, output="features")
    return checked_against(transform, source)


def _published_network(name: str, config: Any) -> tuple[Any, list[str]]:
    """Return the network, and the names of the weights that its checkpoint lacks."""
    auto_class = _auto_class(_is_classifier(config.architectures or []))
    try:
        network, report = auto_class.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:
        check_weights_in(Path(name))
        raise _load_error(name, error) from error
    return network, sorted(report["missing_keys"])


def _retrained_network(name: str, config: Any, weights: Path) -> tuple[Any, list[str]]:
    """Return the network with the user's weights, and the names of those that they lack.

    transformers loads them, since it saves many families under other keys than it uses in memory.
    """
    tensors = read_tensors(weights)
    # A backbone may have gained its classifier in training.
    has_classifier = any(map(_CLASSIFIER_KEY.search, tensors))
    auto_class = _auto_class(has_classifier or _is_classifier(config.architectures or []))
    try:
        with torch.device("meta"):
            skeleton = auto_class.from_config(config)
    except Exception as error:
        raise _load_error(name, error) from error
    state = matching_state(tensors, skeleton, weights)

    network, report = _load_state(type(skeleton), config, state, weights)
    class_counts = {
        saved[0] for _, saved, built in report["mismatched_keys"] if built[0] == config.num_labels
    }
    if len(class_counts) == 1:
        config.num_labels = class_counts.pop()
        config.problem_type = None  # That was said of other classes.
        network, report = _load_state(type(skeleton), config, state, weights)

    for key, saved, built in sorted(report["mismatched_keys"]):
        raise misfit_error(weights, f"{key} is shaped {list(saved)}, not {list(built)}.")
    unexpected = sorted(report["unexpected_keys"])
    if unexpected:
        raise misfit_error(weights, f"It has {len(unexpected)} others, such as {unexpected[0]}.")
    return network, sorted(report["missing_keys"])


def _load_state(
    model_class: Any, config: Any, state: StateDict, weights: Path
) -> tuple[Any, dict[str, Any]]:
    """Return the network and transformers' report on the keys, without printing that."""
    logging = import_library("transformers").logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        network, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:
        raise misfit_error(weights, str(error)) from error
    finally:
        logging.set_verbosity(verbosity)
    return network, report


def _image_processor(name: str, config: Any) -> tuple[Transform, dict[str, Any]]:
    """Return the processor as a function, and as the closest fields of `Preprocessing`."""
    try:
        processor = import_library("transformers").AutoImageProcessor.from_pretrained(name)
    except Exception as error:
        folder = Path(name)
        if folder.is_dir() and not any(folder.glob("*processor_config.json")):
            raise ModelError(
                f"{name} has no preprocessor_config.json, which says how its images are prepared. "
                "Copy that file from the model that it was trained from."
            ) from error
        raise _load_error(name, error) from error
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"

    def transform(picture: Image.Image) -> Any:
        batch = processor(picture.convert(mode), return_tensors="pt")
        return batch["pixel_values"][0]

    try:
        return transform, read_processor(processor.to_dict(), transform)
    except Exception as error:  # Such as one that cuts pictures into patches.
        raise ModelError(
            f"{type(processor).__name__}, the image processor of {name!r}, does not make one plain "
            "image of a picture. Wrap the network in a module that takes a batch of images, and "
            "give that as module:callable."
        ) from error


def _auto_class(is_classifier: bool) -> Any:
    transformers = import_library("transformers")
    return transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel


def _is_classifier(architectures: list[str]) -> bool:
    return any("Classification" in architecture for architecture in architectures)


def _class_names(config: Any) -> list[str] | None:
    # There is an output for each entry, whatever number the first one has.
    id2label = config.id2label or {}
    names = [str(id2label[number]) for number in sorted(id2label, key=int)]
    if all(map(_PLACEHOLDER_NAME.fullmatch, names)):
        return None
    return names


def _output_depends_on(weights: list[str], module: Any, transform: Transform) -> bool:
    """Return whether the output depends on the named weights, which are left filled with NaN."""
    state = module.network.state_dict()
    for name in weights:
        if state[name].is_floating_point():
            state[name].fill_(torch.nan)
    pixels = transform(Image.new("RGB", (256, 256), "grey"))
    try:
        with torch.no_grad():
            output = module.eval()(pixels.unsqueeze(0))
    except Exception:  # What cannot be shown to be unused counts as needed.
        return True
    return bool(output.isnan().any())


def _load_error(name: str, error: Exception) -> ModelError:
    return ModelError(f"transformers cannot load {name!r}: {error}")
