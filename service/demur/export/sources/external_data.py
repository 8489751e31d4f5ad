"""Load the weights that an ONNX file keeps in files beside it."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper

from demur.errors import ModelError
from demur.export.sources.downloads import check_whole, cut_off_error
from demur.export.sources.source import check_size


def load_external_data(network: onnx.ModelProto, path: Path) -> None:
    """Read a network's external weights into it.

    Args:
        network: As it was read without them.
        path: Its file.

    Raises:
        ModelError: A weights file is missing, cut off, or outside the model's folder.
    """
    tensors = list(filter(external_data_helper.uses_external_data, _tensors_in(network.graph)))
    locations = {_location(tensor).value for tensor in tensors}
    files = {location: _weights_file(path, location) for location in locations}
    check_size(sum(file.stat().st_size for file in files.values()))

    for tensor in tensors:
        location = _location(tensor)
        file = files[location.value]
        location.value = file.name
        try:
            external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
        except ValueError as error:  # The tensor lies beyond the file's end.
            raise cut_off_error(file) from error
        except (OSError, onnx.checker.ValidationError) as error:
            raise _unreadable_error(path, file, str(error)) from error
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _weights_file(model: Path, location: str) -> Path:
    """Follow any links to a weights file, as far as the folder in which the model really lies.

    A hub's cache links both files into one folder. To go further would let a downloaded model
    copy any file on this computer into a bundle.
    """
    stated = model.parent / location
    file = stated.resolve()
    folders = (model.parent.resolve(), model.resolve().parent)
    if not any(file.is_relative_to(folder) for folder in folders):
        raise _unreadable_error(model, stated, "it leads out of the model's folder")
    check_whole(stated)
    if not file.is_file():
        raise ModelError(
            f"{model} keeps its weights in {stated}, which does not exist. Download or copy that "
            "file too."
        )
    return file


def _unreadable_error(model: Path, file: Path, reason: str) -> ModelError:
    files = shlex.join([str(model), str(file)])
    return ModelError(
        f"{model} keeps its weights in {file}, which is not read ({reason}). If you trust both "
        f"files, copy them into a new folder, and export from there: cp -L {files} FOLDER"
    )


def _location(tensor: onnx.TensorProto) -> onnx.StringStringEntryProto:
    for entry in tensor.external_data:
        if entry.key == "location":
            return entry
    raise ModelError(f"The weights {tensor.name!r} are said to be in no file: export them again.")


def _tensors_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield attribute.t
            yield from _tensors_in(attribute.g)
