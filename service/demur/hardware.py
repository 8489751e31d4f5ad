"""How much of the machine this process may use."""

import math
import os
from pathlib import Path

CGROUP_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores(quota_file: Path = CGROUP_CPU_QUOTA) -> int:
    """The cores allowed by both affinity and the container's quota; libraries count the host's."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    quota, period = quota_file.read_text().split() if quota_file.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))
