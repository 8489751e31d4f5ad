"""What the model hubs have in common: optional libraries, and ImageNet's classes."""

from importlib import import_module
from types import ModuleType

from demur.datasets.classes import Classes
from demur.errors import ModelError

IMAGENET_CLASSES = 1000
_HUB_EXTRA = ("torchvision", "timm", "transformers")


def import_library(name: str) -> ModuleType:
    """Import a hub's library, or raise a ModelError that says how to install it."""
    try:
        return import_module(name)
    except ImportError as error:
        packages = dict.fromkeys([name, *_HUB_EXTRA])
        raise ModelError(
            f"This needs the package {error.name}. demur's `hub` extra has all that the model hubs "
            f"need: pip install {' '.join(packages)}"
        ) from error


def imagenet() -> Classes:
    """Return ImageNet's classes, with their synsets."""
    info = import_library("timm").data.ImageNetInfo()
    return Classes(info.label_descriptions(), info.label_names())
