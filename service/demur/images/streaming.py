"""Decode a long run of images in batches, a little ahead of their use."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from time import perf_counter
from typing import NamedTuple, TypeVar

from demur.errors import DemurError
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels
from demur.system.hardware import usable_cores

_MAX_BATCH_IMAGES = 64
_MAX_BATCH_BYTES = 8 * 224 * 224 * 3

Source = TypeVar("Source")


class Decoded(NamedTuple):
    """The outcome of decoding one image."""

    result: Pixels | DemurError
    """The pixels, or the reason that there are none."""
    seconds: float


def batch_size(preprocessing: Preprocessing) -> int:
    """Return how many images of this shape go in one batch.

    Small images gain from large batches. Large ones only wait longer and use more memory.
    """
    images_that_fit = _MAX_BATCH_BYTES // math.prod(preprocessing.shape)
    return max(1, min(_MAX_BATCH_IMAGES, images_that_fit))


def decoded_batches(
    sources: Iterable[Source], decode: Callable[[Source], Pixels], size: int
) -> Iterator[list[Decoded]]:
    """Decode the sources, and yield the outcomes in order, `size` at a time.

    A DemurError from `decode` becomes that image's result, and does not end the run.
    """
    batches = _batches(sources, size)
    # The first batch is decoded here, so that a short job starts no thread.
    for batch in islice(batches, 1):
        yield _decode_batch(batch, decode)
    if size == _MAX_BATCH_IMAGES:
        # Tiny images spend their time in Python, where threads would only fight over the GIL.
        for batch in batches:
            yield _decode_batch(batch, decode)
    else:
        yield from _decode_in_threads(batches, decode)


def _batches(sources: Iterable[Source], size: int) -> Iterator[list[Source]]:
    remaining = iter(sources)
    while True:
        batch = list(islice(remaining, size))
        if not batch:
            return
        yield batch


def _decode_in_threads(
    batches: Iterator[list[Source]], decode: Callable[[Source], Pixels]
) -> Iterator[list[Decoded]]:
    """Yield the decoded batches in order, while each thread works on one of the next."""
    threads = usable_cores()
    pending: deque[Future[list[Decoded]]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="decode") as pool:
        for batch in batches:
            pending.append(pool.submit(_decode_batch, batch, decode))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _decode_batch(batch: list[Source], decode: Callable[[Source], Pixels]) -> list[Decoded]:
    outcomes = []
    for source in batch:
        started = perf_counter()
        result: Pixels | DemurError
        try:
            result = decode(source)
        except DemurError as error:
            result = error.detached()
        outcomes.append(Decoded(result, perf_counter() - started))
    return outcomes
