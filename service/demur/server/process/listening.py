"""The listening socket."""

import ctypes
import socket
import struct
import sys
from contextlib import suppress

from demur.errors import DemurError
from demur.system.spelling import option

_BACKLOG = 4096
_SO_ATTACH_FILTER = 26
# A program in classic BPF. Each instruction is an opcode, two jump offsets and an operand.
_DROP_SYN = (
    (0x30, 0, 0, 13),  # Load the TCP flags.
    (0x45, 0, 1, 0x02),  # Unless SYN is set, skip an instruction.
    (0x06, 0, 0, 0),  # Keep nothing of the packet.
    (0x06, 0, 0, 0xFFFFFFFF),  # Keep all of it.
)


def bind(host: str, port: int) -> socket.socket:
    """Claim the port at once. Connections are refused until `listen` is called.

    Raises:
        DemurError: The address is taken, or is not this machine's.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setblocking(False)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from error
    return listener


def listen(listener: socket.socket) -> str:
    """Start to take connections, and return the service's URL.

    Raises:
        DemurError: Another process began to listen on the port since `bind`.
    """
    host, port, *_ = listener.getsockname()
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _cannot_listen(host, port, error) from error
    if listener.family == socket.AF_INET6:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


def ignore_new_connections(listener: socket.socket) -> None:
    """Let no further connection begin, so that the listener can be closed without loss.

    Closing resets the connections that are made but not yet accepted, and so loses their requests.
    A client that is ignored here is refused when it tries again.
    """
    if sys.platform != "linux":
        return
    instructions = b"".join(struct.pack("HBBI", *instruction) for instruction in _DROP_SYN)
    program = ctypes.create_string_buffer(instructions)
    reference = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
    with suppress(OSError):
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, reference)


def _cannot_listen(host: str, port: int, error: OSError) -> DemurError:
    return DemurError(
        f"Cannot listen on {host}:{port}: {error.strerror}. "
        f"Choose another {option('host')} or {option('port')}."
    )
