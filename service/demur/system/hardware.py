"""How much of the machine this process may use. Libraries see the host, not the container."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = CGROUP) -> int:
    """The cores allowed by both affinity and the quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    match _words(cgroup, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period, *_] if quota.isdecimal():
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def usable_memory(cgroup: Path = CGROUP) -> int:
    limits = _words(cgroup, "memory.max", "memory/memory.limit_in_bytes")
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(limit) for limit in limits if limit.isdecimal())])


def _words(cgroup: Path, *names: str) -> list[str]:
    """From whichever files exist: version 2 of cgroups names them otherwise than version 1."""
    files = (cgroup / name for name in names)
    return [word for file in files if file.exists() for word in file.read_text().split()]
