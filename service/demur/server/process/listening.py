"""The listening socket."""

import ctypes
import resource
import socket
import struct
import sys
from contextlib import suppress

from demur.errors import DemurError

BACKLOG = 4096
_OPEN_FILES = 65_536
_SO_ATTACH_FILTER = 26
# Classic BPF: load the TCP flags; if SYN is set keep nothing of the packet, and otherwise all.
_DROP_SYN = ((0x30, 0, 0, 13), (0x45, 0, 1, 0x02), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFFFFFF))


def bind(host: str, port: int) -> socket.socket:
    """Claim the port at once, but refuse connections until `listen`."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setblocking(False)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def listen(listener: socket.socket) -> str:
    """Returns the URL."""
    host, port, *_ = listener.getsockname()
    try:
        listener.listen(BACKLOG)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def ignore_newcomers(listener: socket.socket) -> None:
    """Closing resets connections that are made but not yet accepted, and so loses their requests.

    After this, none is begun. A client that tries is refused when it tries again.
    """
    if sys.platform == "linux":
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in _DROP_SYN))
        with suppress(OSError):
            reference = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, reference)


def allow_many_connections() -> None:
    """Each is an open file, of which shells usually allow only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _cannot_listen(host: str, port: int, error: OSError) -> DemurError:
    return DemurError(
        f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
    )
