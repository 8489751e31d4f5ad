"""How much of the machine this process may use. Libraries see the host, not the container."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")

# Version 2 of cgroups has the first file of each list, and version 1 has the others.
_CPU_LIMIT_FILES = ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
_MEMORY_LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")


def usable_cores(cgroup: Path = CGROUP) -> int:
    """Return the number of cores that both the CPU affinity and the cgroup's quota allow."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    match _read_values(cgroup, _CPU_LIMIT_FILES):
        case [quota, period, *_] if quota.isdecimal():  # Without a quota it is "max" or "-1".
            cores_in_quota = math.ceil(int(quota) / int(period))
            return min(cores, cores_in_quota)
    return cores


def usable_memory(cgroup: Path = CGROUP) -> int:
    """Return the bytes of memory that are installed, or the cgroup's limit if that is lower."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    values = _read_values(cgroup, _MEMORY_LIMIT_FILES)
    limits = [int(value) for value in values if value.isdecimal()]
    return min([installed, *limits])


def _read_values(cgroup: Path, names: tuple[str, ...]) -> list[str]:
    """Return, in order, the values in those of the named files that exist."""
    values: list[str] = []
    for name in names:
        file = cgroup / name
        if file.exists():
            values += file.read_text().split()
    return values
