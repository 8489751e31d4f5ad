"""Request bodies that are compressed with gzip or deflate."""

import asyncio
import zlib

from starlette.types import Message, Receive

from demur.errors import DemurError, UnsupportedImageError

_SUPPORTED = (b"gzip", b"x-gzip", b"deflate")
_UNSUPPORTED = (b"br", b"zstd", b"compress", b"x-compress")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_PIECE_BYTES = 128 * 2**10


def is_compressed(content_encoding: bytes) -> bool:
    """Return whether this Content-Encoding calls for inflating.

    A value that names no compression is passed over, since some clients put a charset there.

    Raises:
        UnsupportedImageError: It names another compression, or several.
    """
    names = [name.strip() for name in content_encoding.lower().split(b",")]
    compressions = [name for name in names if name in _SUPPORTED + _UNSUPPORTED]
    if not compressions:
        return False
    if len(compressions) == 1 and compressions[0] in _SUPPORTED:
        return True
    raise UnsupportedImageError(
        f"Content-Encoding cannot be {b', '.join(compressions).decode()}: compress the body once, "
        "with gzip or deflate, or not at all.",
        "unsupported_encoding",
    )


class Inflater:
    """Stands in for ASGI's `receive`, and gives the body inflated, a small piece at a time.

    A few kilobytes can inflate to gigabytes. In pieces, the reader's limits stop that in time.
    """

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._more_body = True
        self._has_begun = False
        self._may_hold_more = False

    async def receive(self) -> Message:
        """Return the next message.

        Raises:
            DemurError: The body is not one whole gzip or zlib stream.
        """
        if self._may_hold_more:
            await asyncio.sleep(0)  # Other requests get their turn between the pieces.
            compressed = self._stream.unconsumed_tail
        else:
            message = await self._receive()
            if message["type"] != "http.request":
                return message
            compressed = message.get("body", b"")
            self._more_body = message.get("more_body", False)

        piece = self._inflate(compressed)
        self._may_hold_more = len(piece) == _PIECE_BYTES and not self._stream.eof
        more_body = self._more_body or self._may_hold_more
        if not more_body and self._has_begun and not self._stream.eof:
            raise _bad_encoding("it is cut off")
        return {"type": "http.request", "body": piece, "more_body": more_body}

    def _inflate(self, compressed: bytes) -> bytes:
        if compressed:
            self._has_begun = True
        try:
            piece = self._stream.decompress(compressed, _PIECE_BYTES)
        except zlib.error as error:
            raise _bad_encoding(str(error)) from error
        if self._stream.unused_data:
            raise _bad_encoding("more bytes follow its end")
        return piece


def _bad_encoding(cause: str) -> DemurError:
    return DemurError(
        f"The body cannot be inflated ({cause}): send one whole gzip or zlib stream, or leave out "
        "Content-Encoding.",
        "bad_encoding",
    )
