"""Decode uploads off the event loop. Large images have their own threads and a memory budget."""

import asyncio
from dataclasses import dataclass
from functools import partial

from demur.images.data_urls import as_file
from demur.images.decoding import EncodedImage
from demur.images.preprocessing import Preprocessing
from demur.images.sources import Pixels
from demur.server.inference.budget import Budget, Owner
from demur.server.inference.pool import FairPool

# Up to these sizes, decoding is quicker than handing it to a thread.
INLINE_BYTES = 8192
_INLINE_PIXELS = 128 * 128

_SMALL_PIXELS = 2_100_000


@dataclass(frozen=True)
class LargeImage:
    """An image that has not been decoded, because it must first wait for this much memory."""

    memory: int


class Decoders:
    """The threads that turn uploads, which are files or data URLs, into a network's pixels.

    The models share the threads' time and the memory fairly. Each method raises DemurError for an
    upload that is not a usable image.

    Args:
        threads: How many small images, and how many large ones, are decoded at once.
        memory: What large images are decoded in.
    """

    def __init__(self, threads: int, memory: Budget) -> None:
        self.threads = threads
        self._memory = memory
        self._small_pool = FairPool(threads, "decode")
        self._large_pool = FairPool(threads, "decode-large")

    async def decode(self, upload: bytes, preprocessing: Preprocessing) -> Pixels:
        """Decode an image of any size, which is not for a prediction."""
        result = await self.decode_if_small(upload, preprocessing, owner=None)
        if isinstance(result, LargeImage):
            return await self.decode_large(upload, preprocessing, result, owner=None, patient=False)
        return result

    async def decode_if_small(
        self, upload: bytes, preprocessing: Preprocessing, owner: Owner
    ) -> Pixels | LargeImage:
        """Decode a small image, or return the memory that a large one needs."""
        if len(upload) <= INLINE_BYTES:
            result = _decode_within(_INLINE_PIXELS, upload, preprocessing)
            if not isinstance(result, LargeImage):
                return result
        work = partial(_decode_within, _SMALL_PIXELS, upload, preprocessing)
        return await asyncio.wrap_future(self._small_pool.submit(owner, work))

    async def decode_large(
        self,
        upload: bytes,
        preprocessing: Preprocessing,
        image: LargeImage,
        owner: Owner,
        patient: bool,
    ) -> Pixels:
        """Decode an image once its memory is free. `patient` is as for `Budget.acquire`."""
        await self._memory.acquire(image.memory, owner, patient)
        loop = asyncio.get_running_loop()
        release = partial(self._memory.release, image.memory, owner)
        job = self._large_pool.submit(owner, partial(_decode, upload, preprocessing))
        # A thread cannot be stopped, so its memory stays held even if the request is cancelled.
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(release))
        return await asyncio.wrap_future(job)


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
