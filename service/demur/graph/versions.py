"""Bring a model to an operator set that later edits can rely on."""

from onnx import ModelProto, inliner, version_converter

from demur.errors import ModelError
from demur.graph.operators import STANDARD_DOMAINS

OLDEST_THAT_RUNS = 7
OLDEST_FOR_INT8 = 13  # The first with a scale for each channel.
OLDEST_FOR_PASSES = 18


def with_opset_at_least(model: ModelProto, opset: int) -> ModelProto:
    """Return the model with its functions inlined, upgraded to `opset` if it is older.

    Raises:
        ModelError: If ONNX cannot upgrade one of the operators.
    """
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    try:
        if model.functions:
            model = inliner.inline_local_functions(model)
        if any(version < opset for version in versions):
            model = version_converter.convert_version(model, opset)
    except RuntimeError as error:
        raise ModelError(
            f"The network is too old to upgrade: export it with opset {OLDEST_FOR_PASSES}. {error}"
        ) from error
    return model
