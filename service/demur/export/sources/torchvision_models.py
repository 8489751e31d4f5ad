"""Open a network from torchvision, with its class names and preprocessing."""

from demur.errors import ModelError
from demur.export.sources.hubs import import_library
from demur.export.sources.source import Source
from demur.export.sources.transforms import checked_against

# What torchvision sets when it loads its own weights, as fine-tuning did. No state dict shows it.
_PRETRAINED_SETTINGS = {
    "googlenet": {"transform_input": True, "aux_logits": False, "init_weights": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}


def open_torchvision(name: str, pretrained: bool) -> Source:
    """Open a network by its name in torchvision.

    Raises:
        ModelError: torchvision is not installed, or cannot load the network.
    """
    models = import_library("torchvision").models
    try:
        weights = models.get_model_weights(name).DEFAULT
        if pretrained:
            network = models.get_model(name, weights=weights)
        else:
            network = models.get_model(name, **_PRETRAINED_SETTINGS.get(name, {}))
    except Exception as error:
        raise ModelError(f"torchvision cannot load {name!r}: {error}") from error

    transform = weights.transforms()
    preprocessing = {
        "size": (transform.crop_size[0], transform.crop_size[-1]),
        "fit": "crop",
        "resize": transform.resize_size[0],
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    names = list(weights.meta["categories"])
    return checked_against(transform, Source(network, preprocessing, names))
