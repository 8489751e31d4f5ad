"""Open a network from torchvision, with its class names and preprocessing."""

import difflib
from pathlib import Path

from demur.errors import ModelError
from demur.export.sources.checkpoints import load_weights
from demur.export.sources.hubs import import_library
from demur.export.sources.source import Source
from demur.export.sources.transforms import checked_against

# What torchvision sets when it loads its own weights, as fine-tuning did. No state dict shows it.
_PRETRAINED_SETTINGS = {
    "googlenet": {"transform_input": True, "aux_logits": False, "init_weights": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}


def open_torchvision(name: str, weights: Path | None) -> Source:
    """Open a network by its name in torchvision.

    Args:
        name: Such as resnet50.
        weights: A checkpoint to load in place of the published weights.

    Raises:
        ModelError: torchvision is not installed, or cannot load the network as a classifier.
    """
    models = import_library("torchvision").models
    name = name.lower()
    classifiers = models.list_models(module=models)
    if name not in classifiers:
        # A detector's or a segmenter's name holds that of its backbone.
        alike = [known for known in classifiers if known in name]
        alike = alike or difflib.get_close_matches(name, classifiers) or ["resnet50"]
        raise ModelError(
            f"{name!r} is not one of torchvision's image classifiers. Give one that is, such as "
            f"torchvision:{alike[0]}."
        )
    try:
        published = models.get_model_weights(name).DEFAULT
        if weights is None:
            network = models.get_model(name, weights=published)
        else:
            network = models.get_model(name, **_PRETRAINED_SETTINGS.get(name, {}))
    except Exception as error:
        raise ModelError(f"torchvision cannot load {name!r}: {error}") from error
    if weights is not None:
        load_weights(network, weights)

    transform = published.transforms()
    preprocessing = {
        "size": (transform.crop_size[0], transform.crop_size[-1]),
        "fit": "crop",
        "resize": transform.resize_size[0],
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    names = list(published.meta["categories"])
    return checked_against(transform, Source(network, preprocessing, names, output="logits"))
