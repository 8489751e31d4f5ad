"""Bring a model to an operator set that later edits can rely on."""

from onnx import ModelProto, inliner, version_converter

from demur.errors import ModelError

OLDEST_THAT_RUNS = 7
OLDEST_FOR_INT8 = 13  # The first with a scale for each channel.
OLDEST_FOR_PASSES = 18


def at_least(model: ModelProto, opset: int) -> ModelProto:
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    try:
        model = inliner.inline_local_functions(model) if model.functions else model
        if min(versions, default=opset) < opset:
            model = version_converter.convert_version(model, opset)
    except RuntimeError as error:
        raise ModelError(
            f"The network is too old to upgrade: export it with opset {OLDEST_FOR_PASSES}. {error}"
        ) from None
    return model
