"""Compiles the C++ in `kernels/` for this machine, once, and keeps the library in the cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import jax
import jaxlib

from eaglejax.utils.system import cache_dir, private_folder

SOURCES = Path(__file__).parent / "kernels"
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread")
# Every 64-bit Arm CPU has NEON, so only x86 needs its vector extensions switched on.
X86_FLAGS = ("-march=native", "-mprefer-vector-width=512")
TIMEOUT_SECONDS = 300


class BuildError(Exception):
    """The kernels could not be built or loaded. Its message is one line."""


def load_library() -> ctypes.CDLL:
    """Load the kernels from the cache if they are there and intact, else compile them."""
    with suppress(OSError):
        return _load_or_build(private_folder(cache_dir() / "kernels"))
    # The cache is read-only, full, not ours, or on a file system that forbids execution.
    try:
        with tempfile.TemporaryDirectory(prefix="eaglejax-") as folder:
            return _load_or_build(Path(folder))
    except OSError as error:
        raise BuildError(str(error)) from error


def _load_or_build(folder: Path) -> ctypes.CDLL:
    key = _cache_key()
    # A library's name ends in its checksum: loading a damaged one could crash the process.
    for library in folder.glob(f"{key}-*.so"):
        if library.stem == f"{key}-{_digest(library.read_bytes())}":
            return ctypes.CDLL(str(library))
        library.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / "kernels.so"
        _compile(built)
        library = built.replace(folder / f"{key}-{_digest(built.read_bytes())}.so")
    return ctypes.CDLL(str(library))


def _command() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    return [*compiler, *FLAGS, *(X86_FLAGS if platform.machine() == "x86_64" else ())]


def _compile(library: Path) -> None:
    compiler, *flags = _command()
    files = ["-isystem", jax.ffi.include_dir(), str(SOURCES / "handlers.cc"), "-o", str(library)]
    try:
        result = subprocess.run(
            [compiler, *flags, "-shared", *files],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except OSError as error:
        raise BuildError(f"no C++ compiler at {compiler!r}; install one or set CXX") from error
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"{compiler} did not finish in {TIMEOUT_SECONDS} s") from error
    if result.returncode != 0:
        causes = (line.partition("error:")[2].strip() for line in result.stderr.splitlines())
        cause = next(filter(None, causes), f"exit status {result.returncode}")
        raise BuildError(f"{compiler} failed: {cause}")


def _cache_key() -> str:
    sources = [path.read_text() for path in sorted(SOURCES.iterdir())]
    return _digest(repr((sources, _command(), describe_cpu(), jaxlib.__version__)).encode())


def describe_cpu() -> list[str]:
    """Describe this CPU for cache keys, since different machines may share one home folder."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return [platform.machine(), platform.node()]
    wanted = {line for line in lines if line.startswith(("model name", "flags", "Features"))}
    return [platform.machine(), *platform.libc_ver(), *sorted(wanted)]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
