"""How much memory the process uses."""

import resource
import sys

import jax
import psutil


def peak_bytes() -> int:
    """The most that the process has had resident."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_device_bytes() -> int | None:
    """None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss
