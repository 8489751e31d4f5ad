"""The limit on open files, of which each connection is one."""

import logging
import math
import resource
import time
from contextlib import suppress

_OPEN_FILES = 65_536
_WARNING_SECONDS = 10

log = logging.getLogger("demur")


def raise_open_file_limit() -> None:
    """Allow many connections. Shells usually allow only 1,024 open files."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard_limit, _OPEN_FILES)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, wanted), hard_limit))


class DescriptorShortage:
    """Logs that a process has run out of file descriptors, without filling the log with it.

    Args:
        consequence: What becomes of new connections meanwhile.
    """

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._warned_at = -math.inf

    def warn(self) -> None:
        """Log the shortage, unless that has just been done."""
        now = time.monotonic()
        if now - self._warned_at < _WARNING_SECONDS:
            return
        self._warned_at = now
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        log.error(
            "Out of file descriptors at a limit of %d, so %s. Raise the limit with `ulimit -n`.",
            limit,
            self._consequence,
        )
