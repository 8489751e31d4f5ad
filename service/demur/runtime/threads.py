"""Keep torch from taking a whole machine for arithmetic that is too small to share out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Compute on the calling thread alone, and then give the caller its own setting back.

    torch's threads spin while they wait for each other. On a busy machine each of an answer's
    hundred small steps would wait for a thread that has no core.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
