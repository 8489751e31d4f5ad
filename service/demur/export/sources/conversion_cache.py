"""Remember the ONNX form of a library's network, since converting one takes many seconds."""

import hashlib
import sys
from collections.abc import Callable

import onnx
import onnxscript
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from demur.system.disk_cache import DiskCache

# A version number says what these libraries' code does. Nothing says that of a user's own.
_LIBRARIES = frozenset({"demur", "timm", "torch", "torchvision", "transformers"})


def converted_once(
    module: nn.Module, example: Tensor, convert: Callable[[], onnx.ModelProto]
) -> onnx.ModelProto:
    """Return what `convert` makes of a module, from the user's cache if it has been made before."""
    cache = DiskCache.of_user()
    libraries = {type(layer).__module__.partition(".")[0] for layer in module.modules()}
    if not cache.enabled or not libraries <= _LIBRARIES:
        return convert()

    key = _key(module, example, libraries | {"demur", "torch"})
    found = cache.get([key])
    if found:
        return onnx.load_from_string(found[key])
    model = convert()
    cache.put({key: model.SerializeToString()})
    return model


def _key(module: nn.Module, example: Tensor, libraries: set[str]) -> bytes:
    versions = [sys.modules[name].__version__ for name in sorted(libraries)]
    hashed = hashlib.sha256(repr((versions, onnxscript.__version__, example.shape)).encode())
    hashed.update(repr(module).encode())

    # Some settings, such as the number of attention heads, show only in what the module computes.
    noise = torch.randn(example.shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        outputs = tree_leaves(module(noise))
    for tensor in [*module.parameters(), *module.buffers(), *outputs]:
        if isinstance(tensor, Tensor):
            hashed.update(tensor.contiguous().numpy().tobytes())
    return hashed.digest()
