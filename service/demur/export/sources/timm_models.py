"""Open a network from timm, with its class names and preprocessing."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from demur.errors import ModelError
from demur.export.sources.checkpoints import load_weights, matching_state, read_tensors
from demur.export.sources.downloads import check_weights_in
from demur.export.sources.hubs import import_library
from demur.export.sources.source import Output, Source
from demur.export.sources.transforms import checked_against


def open_timm(name: str, weights: Path | None) -> Source:
    """Open a network by its name in timm, its repository on the Hugging Face Hub, or its folder.

    Args:
        name: Any of those.
        weights: A checkpoint to load in place of the published weights.

    Raises:
        ModelError: timm is not installed, or cannot load the network.
    """
    timm = import_library("timm")
    try:
        network = timm.create_model(_reference(name), pretrained=weights is None)
    except KeyError as error:  # Its config.json names no architecture of timm's.
        raise ModelError(
            f"timm cannot load {name!r}: its configuration lacks {error}. If transformers saved "
            f"it, give it as hf:{name}."
        ) from error
    except Exception as error:
        check_weights_in(Path(name))
        raise ModelError(f"timm cannot load {name!r}: {error}") from error
    if weights is not None:
        _fit_classifier_to(network, weights)
        load_weights(network, weights)

    names = _stated_names(network)
    if not names:
        subset = timm.data.infer_imagenet_subset(network)
        if subset:
            names = timm.data.ImageNetInfo(subset).label_descriptions()

    config = timm.data.resolve_model_data_config(network)
    channels, height, width = config["input_size"]
    preprocessing = {
        "size": (height, width),
        "colour": "grey" if channels == 1 else "rgb",
        "interpolation": config["interpolation"],
        "mean": config["mean"],
        "std": config["std"],
        **_geometry(config),
    }
    timm_transform = timm.data.create_transform(**config)
    mode = "L" if channels == 1 else "RGB"

    def transform(picture: Image.Image) -> Any:
        return timm_transform(picture.convert(mode))

    output: Output = "logits" if network.num_classes else "features"
    return checked_against(transform, Source(network, preprocessing, names, output=output))


def _fit_classifier_to(network: Any, weights: Path) -> None:
    """Give a backbone such as DINOv2 the classifier that it gained in training, if it did."""
    if network.num_classes:
        return
    state = matching_state(read_tensors(weights), network, weights)
    for layer in np.ravel(network.pretrained_cfg.get("classifier") or []):
        if f"{layer}.weight" in state:
            network.reset_classifier(len(state[f"{layer}.weight"]))


def _reference(name: str) -> str:
    if Path(name).is_dir():
        return f"local-dir:{name}"
    if "/" in name:
        return f"hf-hub:{name}"
    return name


def _stated_names(network: Any) -> list[str] | None:
    names = network.pretrained_cfg.get("label_names")
    if not isinstance(names, dict):
        return list(names) if names else None
    # A dict is keyed by the outputs' numbers, as text, and may leave some of them out.
    by_number = {str(number): name for number, name in names.items()}
    numbers = [str(index) for index in range(network.num_classes)]
    return [by_number.get(number, number) for number in numbers]


def _geometry(config: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `Preprocessing` that resize as timm's transforms_imagenet_eval does."""
    _, height, width = config["input_size"]
    box_height = int(height / config["crop_pct"])
    box_width = int(width / config["crop_pct"])
    box = (box_height, box_width)

    if config["crop_mode"] == "border":
        mean = np.broadcast_to(config["mean"], 3)
        mean_colour = tuple(round(255 * float(level)) for level in mean)
        return {"fit": "pad", "resize_box": box, "padding": mean_colour}
    fit = "stretch" if config["crop_mode"] == "squash" else "crop"
    if height == width and box_height >= height:
        return {"fit": fit, "resize": box_height}
    return {"fit": fit, "resize_box": box, "padding": (0, 0, 0)}
