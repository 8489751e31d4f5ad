"""Bring a model to an operator set that later edits can rely on."""

from onnx import ModelProto, inliner, version_converter

from demur.errors import ModelError
from demur.graph.editing import copied
from demur.graph.operators import STANDARD_DOMAINS

OLDEST_THAT_RUNS = 7
OLDEST_FOR_INT8 = 13  # The first with a scale for each channel.
OLDEST_FOR_PASSES = 18
IR_VERSION_WITHOUT_WEIGHT_INPUTS = 4  # Before it, weights had to be listed as inputs too.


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
            if model.ir_version < IR_VERSION_WITHOUT_WEIGHT_INPUTS:
                model = copied(model)
                model.ir_version = IR_VERSION_WITHOUT_WEIGHT_INPUTS
            model = version_converter.convert_version(model, opset)
    except Exception as error:  # The converter's errors share no narrower base.
        reason = str(error).rpartition("failed: ")[2]  # After the place in ONNX's source code.
        raise ModelError(
            f"The network's opset {min(versions, default=0)} is too old to upgrade ({reason}). "
            f"Export it again with opset {OLDEST_FOR_PASSES}."
        ) from error
    return model
