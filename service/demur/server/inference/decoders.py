"""Decode uploads off the event loop. Large images have their own threads and a memory budget."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from demur.images.data_urls import as_file
from demur.images.decoding import EncodedImage
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels
from demur.server.inference.budget import Budget

# Up to these sizes, decoding is quicker than handing it to a thread.
INLINE_BYTES = 8192
_INLINE_PIXELS = 128 * 128

_SMALL_PIXELS = 2_100_000
_BACKLOG_BUDGETS = 10
_NICENESS = 4


@dataclass(frozen=True)
class LargeImage:
    """An image that has not been decoded, because it must first wait for this much memory."""

    memory: int


class Decoders:
    """The threads that turn uploads, which are files or data URLs, into a network's pixels.

    Each method raises DemurError for an upload that is not a usable image.
    """

    def __init__(self, threads: int, memory: int) -> None:
        self._budget = Budget(memory, backlog=_BACKLOG_BUDGETS * memory)
        self._small_pool = ThreadPoolExecutor(threads, "decode", _lower_priority)
        self._large_pool = ThreadPoolExecutor(threads, "decode-large", _lower_priority)

    async def decode(self, upload: bytes, preprocessing: Preprocessing) -> Pixels:
        """Decode an image of any size."""
        result = await self.decode_if_small(upload, preprocessing)
        if isinstance(result, LargeImage):
            return await self.decode_large(upload, preprocessing, result.memory, patient=False)
        return result

    async def decode_if_small(
        self, upload: bytes, preprocessing: Preprocessing
    ) -> Pixels | LargeImage:
        """Decode a small image, or return the memory that a large one needs."""
        if len(upload) <= INLINE_BYTES:
            result = _decode_within(_INLINE_PIXELS, upload, preprocessing)
            if not isinstance(result, LargeImage):
                return result
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(
            self._small_pool, _decode_within, _SMALL_PIXELS, upload, preprocessing
        )

    async def decode_large(
        self, upload: bytes, preprocessing: Preprocessing, memory: int, patient: bool
    ) -> Pixels:
        """Decode an image once `memory` is free. `patient` is as for `Budget.acquire`."""
        await self._budget.acquire(memory, patient)
        loop = asyncio.get_running_loop()
        job = self._large_pool.submit(_decode, upload, preprocessing)
        # A thread cannot be stopped, so its memory stays held even if the request is cancelled.
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(self._budget.release, memory))
        return await asyncio.wrap_future(job)


def _lower_priority() -> None:
    """Let the event loop come first for a core, so that probes and refusals stay quick."""
    if sys.platform == "linux":  # Elsewhere this would affect the whole process.
        os.nice(_NICENESS)


def _decode(upload: bytes, preprocessing: Preprocessing) -> Pixels:
    image = EncodedImage(as_file(upload))
    return preprocessing.frame(image)


def _decode_within(
    max_pixels: int, upload: bytes, preprocessing: Preprocessing
) -> Pixels | LargeImage:
    image = EncodedImage(as_file(upload))
    if image.pixels > max_pixels:
        # The image itself is dropped, since even an open header can hold much memory.
        return LargeImage(preprocessing.decoding_memory(image))
    return preprocessing.frame(image)
