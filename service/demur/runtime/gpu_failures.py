"""Tell a failure of the GPU from a fault in a bundle or an image."""

import re

from demur.errors import DeviceError

# torch and onnxruntime raise most of these as their general errors, so only the text tells.
_GPU_FAILURE = re.compile(
    r"(CUDA|CUBLAS|CUDNN|CUSOLVER)( driver)? (error|failure|out of memory)", re.IGNORECASE
)


def raise_if_gpu_failed(error: Exception) -> None:
    """Raise DeviceError if a library's error comes from CUDA itself."""
    if _GPU_FAILURE.search(str(error)):
        cause = str(error).strip().splitlines()[0]
        raise DeviceError(f"The GPU failed: {cause}") from error
