"""Operating-system helpers: usable cores, cache folders, atomic writes and memory use."""

import math
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from eaglejax.errors import EaglejaxError

CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def allowed_cores() -> int:
    """Count the cores in this process's affinity mask, which may be far fewer than exist."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def usable_cores() -> int:
    """Count the cores that this process can keep busy, given its container's CPU quota too."""
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = CONTAINER_QUOTA.read_text().split()
        return min(allowed_cores(), math.ceil(int(quota) / int(period)))
    return allowed_cores()


def cache_dir() -> Path:
    """Return `EAGLEJAX_CACHE_DIR`, or else our folder in the user's cache. It may not exist yet."""
    if chosen := os.environ.get("EAGLEJAX_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eaglejax"


def private_folder(folder: Path) -> Path:
    """Create `folder` if needed. Raise if others can write to it, as we run code from there."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.stat()
    if os.name != "posix" or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is not private")
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that a crash leaves either all of it or none."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise EaglejaxError(f"cannot write {path}: {error.strerror}") from error


def peak_bytes() -> int:
    """Return this process's peak resident memory."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_device_bytes() -> int | None:
    """Return the first device's peak memory use, or None on a CPU."""
    import jax  # not at the top, since `--help` imports this module

    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss
