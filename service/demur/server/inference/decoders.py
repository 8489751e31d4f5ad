"""Decode uploads off the event loop. Large images have their own threads and a memory budget."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from demur.images.decoding import Encoded
from demur.images.preprocessing import Pixels, Preprocessing
from demur.server.http.json import as_file
from demur.server.inference.budget import Budget

# Up to these sizes, decoding is quicker than handing it to a thread.
INLINE_BYTES, _INLINE_PIXELS = 8192, 128 * 128
_SMALL_PIXELS = 2_100_000
_BACKLOG_BUDGETS = 10
_NICENESS = 4


class Decoders:
    def __init__(self, threads: int, memory: int) -> None:
        self.budget = Budget(memory, backlog=_BACKLOG_BUDGETS * memory)
        self._small = ThreadPoolExecutor(threads, "decode", _give_way)
        self._large = ThreadPoolExecutor(threads, "decode-large", _give_way)

    async def decode(self, upload: bytes, preprocessing: Preprocessing) -> Pixels:
        result = await self.small(upload, preprocessing)
        if isinstance(result, int):
            return await self.large(upload, preprocessing, result, patient=False)
        return result

    async def small(self, upload: bytes, preprocessing: Preprocessing) -> Pixels | int:
        """For a large image, only the memory that it needs."""
        if len(upload) <= INLINE_BYTES:
            result = _decode_within(_INLINE_PIXELS, upload, preprocessing)
            if not isinstance(result, int):
                return result
        return await asyncio.get_running_loop().run_in_executor(
            self._small, _decode_within, _SMALL_PIXELS, upload, preprocessing
        )

    async def large(
        self, upload: bytes, preprocessing: Preprocessing, memory: int, patient: bool
    ) -> Pixels:
        await self.budget.take(memory, patient)
        loop = asyncio.get_running_loop()
        job = self._large.submit(lambda: preprocessing.frame(Encoded(as_file(upload))))
        # A thread cannot be stopped, so its memory stays taken even if the request is cancelled.
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(self.budget.give, memory))
        return await asyncio.wrap_future(job)


def _give_way() -> None:
    """The event loop comes first for a core, so that probes and refusals stay quick."""
    if sys.platform == "linux":  # Elsewhere this would affect the whole process.
        os.nice(_NICENESS)


def _decode_within(pixels: int, upload: bytes, preprocessing: Preprocessing) -> Pixels | int:
    """A larger image is not handed back, since even an open header can hold much memory."""
    image = Encoded(as_file(upload))
    return preprocessing.frame(image) if image.pixels <= pixels else image.memory
