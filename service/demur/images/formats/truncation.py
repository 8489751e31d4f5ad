"""Keep Pillow strict about cut-off files, whatever the rest of the process has asked of it.

Training scripts often set `ImageFile.LOAD_TRUNCATED_IMAGES`, and Pillow has no such setting for
one image. Clearing it would break the caller's other threads. So while demur decodes, its place
is taken by a value that is false in the decoding threads and true in all others.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ImageFile

_lock = threading.Lock()
_decoding_threads: list[int] = []


class _TrueInOtherThreads:
    """A value that is false in the threads where demur is decoding."""

    def __bool__(self) -> bool:
        return threading.get_ident() not in _decoding_threads


_STAND_IN = _TrueInOtherThreads()


@contextmanager
def refusing_truncated_images() -> Iterator[None]:
    """Have Pillow raise on damaged data in this thread, as it does by default."""
    thread = threading.get_ident()
    with _lock:
        if ImageFile.LOAD_TRUNCATED_IMAGES:
            ImageFile.LOAD_TRUNCATED_IMAGES = _STAND_IN  # type: ignore[assignment]
        _decoding_threads.append(thread)
    try:
        yield
    finally:
        with _lock:
            _decoding_threads.remove(thread)
            setting: object = ImageFile.LOAD_TRUNCATED_IMAGES
            if setting is _STAND_IN and not _decoding_threads:
                ImageFile.LOAD_TRUNCATED_IMAGES = True
