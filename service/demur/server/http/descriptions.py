"""What /v1/models says of a model: its task's own manifest, and how it is being served."""

import functools
import operator
from typing import Any, get_args

from pydantic import BaseModel, Field, create_model
from typing_extensions import TypedDict

from demur.bundle.contents import AnyManifest
from demur.bundle.manifest import Manifest, Record
from demur.predictor import Predictor


class _InService(Record):
    name: str
    hardware: str = Field(description="What runs the network and the sampling.")
    options: list[str] = Field(description="The options that apply to the default method.")


def _description_type(manifest_type: type[Manifest]) -> type[BaseModel]:
    return create_model(
        manifest_type.__name__.replace("Manifest", "Model"),
        __base__=(_InService, manifest_type),
        __doc__="A bundle in service: its manifest, and where it runs.",
    )


_MANIFEST_UNION, _ = get_args(AnyManifest)
_DESCRIPTION_TYPES = {
    manifest_type: _description_type(manifest_type) for manifest_type in get_args(_MANIFEST_UNION)
}

Model: Any = functools.reduce(operator.or_, _DESCRIPTION_TYPES.values())
"""The union of every task's description, from which FastAPI writes the schema."""


class Models(TypedDict):
    models: list[Model]


def describe(predictor: Predictor) -> Model:
    """Return the description of a model in service."""
    description_type = _DESCRIPTION_TYPES[type(predictor.manifest)]
    return description_type(
        name=predictor.name,
        hardware=predictor.hardware,
        options=sorted(predictor.task.default_method_options),
        **dict(predictor.manifest),
    )
