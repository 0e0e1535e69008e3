"""How many cores this process may use, which can be far fewer than the machine has."""

import math
import os
from contextlib import suppress
from pathlib import Path

CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def allowed_cores() -> int:
    """Those on which its threads may run."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def usable_cores() -> int:
    """Those that it may keep busy. A container's quota does not show in the affinity."""
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = CONTAINER_QUOTA.read_text().split()
        return min(allowed_cores(), math.ceil(int(quota) / int(period)))
    return allowed_cores()
