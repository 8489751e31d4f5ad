"""Decode a long run of images in batches, a little ahead of their use."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from time import perf_counter
from typing import TypeVar

from demur.errors import DemurError
from demur.images.preprocessing import Pixels, Preprocessing
from demur.system.hardware import usable_cores

_MAX_BATCH_IMAGES = 64
_MAX_BATCH_BYTES = 8 * 224 * 224 * 3

Source = TypeVar("Source")
Decoded = tuple[Pixels | DemurError, float]
"""The pixels or the reason that there are none, and the seconds that it took."""


def batch_size(preprocessing: Preprocessing) -> int:
    """Small images gain from large batches. Large ones only wait longer and use more memory."""
    return max(1, min(_MAX_BATCH_IMAGES, _MAX_BATCH_BYTES // math.prod(preprocessing.shape)))


def decoded_batches(
    sources: Iterable[Source], decode: Callable[[Source], Pixels], size: int
) -> Iterator[list[Decoded]]:
    def timed(source: Source) -> Decoded:
        start = perf_counter()
        try:
            return decode(source), perf_counter() - start
        except DemurError as error:
            return error.detached(), perf_counter() - start

    def decode_all(batch: list[Source]) -> list[Decoded]:
        return list(map(timed, batch))

    remaining = iter(sources)
    batches = iter(lambda: list(islice(remaining, size)), [])
    # The first batch is decoded here, so that a short job starts no thread.
    yield from map(decode_all, islice(batches, 1))
    # Tiny images spend their time in Python, where threads would only fight over the GIL.
    if size == _MAX_BATCH_IMAGES:
        yield from map(decode_all, batches)
        return
    threads = usable_cores()
    with ThreadPoolExecutor(threads, "decode") as pool:
        ahead = deque(pool.submit(decode_all, batch) for batch in islice(batches, threads))
        while ahead:
            ahead.extend(pool.submit(decode_all, batch) for batch in islice(batches, 1))
            yield ahead.popleft().result()
