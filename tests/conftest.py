"""Settings for every test. They must be in place before JAX is imported."""

import atexit
import contextlib
import gc
import glob
import importlib.metadata
import importlib.util
import os
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest

with contextlib.suppress(ImportError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

# Kept between runs: the native kernels and JAX's compilation cache. Both are keyed by the code that
# was compiled, so a stale entry is a miss. The folder can be deleted at any time between runs.
KEPT = Path(__file__).parents[1] / ".test-cache"

if not os.environ.get("EAGLEJAX_CACHE_DIR"):
    # The engine's programs last for one run, since their keys do not cover what a test defines or
    # patches. Workers and subprocesses inherit the folder, and reuse each other's programs.
    os.environ["EAGLEJAX_CACHE_DIR"] = tempfile.mkdtemp(prefix="eaglejax-tests-")
    atexit.register(shutil.rmtree, os.environ["EAGLEJAX_CACHE_DIR"], ignore_errors=True)
    with contextlib.suppress(OSError):  # a read-only checkout builds the kernels in each run
        (KEPT / "kernels").mkdir(mode=0o700, parents=True, exist_ok=True)
        Path(os.environ["EAGLEJAX_CACHE_DIR"], "kernels").symlink_to(KEPT / "kernels")

os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu asks a cloud metadata server for its topology
if glob.glob("/dev/nvidia[0-9]*") and importlib.util.find_spec("jax_plugins"):
    # Workers and their subprocesses share one card. Tiny models gain nothing from autotuning.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{0.5 / int(workers):.3f}")
elif importlib.util.find_spec("libtpu") is None:
    # Tiny models spend their time compiling. This skips LLVM's passes only, not XLA's own.
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    # XLA's older emitters compile two to three times as fast. `make test` asks for them.
    if os.environ.get("QUICK_EMITTERS") and importlib.metadata.version("jaxlib") == "0.10.2":
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # source lines slow a compile
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(KEPT / "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # Some tests read the names of a compiled program's operations.
    os.environ.setdefault("JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY", "true")
elif not glob.glob("/dev/accel*") + glob.glob("/dev/vfio/[0-9]*"):  # libtpu, but no TPU
    os.environ.update(
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_LOG_DIR="disabled",
        JAX_PLATFORMS="cpu",
    )

# On tiny matrices, the oracles' threads only spin on the core that the other worker needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tracing makes millions of small objects, which the default thresholds scan again and again.
gc.set_threshold(50_000, 20, 100)


_folder = None  # of the last test module


@pytest.fixture(autouse=True, scope="module")
def _tidy_memory(request):
    """Frees the last module's garbage, and hides what is left (JAX's caches) from later scans.

    JAX's caches are emptied between folders, which share few programs. Each program takes dozens
    of memory mappings, and Linux allows a process 65,530.
    """
    global _folder
    if request.path.parent != _folder:
        import jax

        _folder = request.path.parent
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _warnings_repeat():
    """A fallback warns once in a process, and each test must see its own."""
    from eaglejax.ops.dispatch import warn_once

    warn_once.cache_clear()


@pytest.fixture(autouse=True, scope="session")
def _engine_programs_skip_jaxs_cache():
    """The engine marks each program as unique, so JAX would store it and never find it again."""
    from jax._src.config import persistent_cache_min_compile_time_secs as least_seconds

    from eaglejax.compile.cache import CompileCache

    program = CompileCache.program

    def unstored(*arguments, **options):
        with least_seconds(float("inf")):
            return program(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompileCache, "program", unstored)
        yield


# A set that holds strings, a set of enums, or an object's address. A dict has a colon.
VARYING_TEXT = re.compile(r"\{(?=[^{}]*')[^{}:]*, [^{}:]*\}|\{<[^{}]*>, | at 0x")


def pytest_collection_modifyitems(items):
    """Refuses ids that differ between processes. xdist stops on them, but only in some runs."""
    if varying := [item.nodeid for item in items if VARYING_TEXT.search(item.nodeid)]:
        raise pytest.UsageError(f"these ids vary from run to run, so name the cases: {varying}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_only"):
        import jax

        if jax.default_backend() != "cpu":
            pytest.skip("it assumes that JAX's default device is a CPU")


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows whenever JAX compiles anything, or a program is sought in our cache."""
    import jax

    from eaglejax.compile.cache import CompileCache

    seen, get = [], CompileCache.program
    monkeypatch.setattr(CompileCache, "program", lambda *ask: (seen.append(ask), get(*ask))[1])

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """`reference(name)` is one of `mtp_references.CASES`, written once."""
    from tests.draft.mtp_references import CASES  # skips where there is no torch

    @cache
    def written(name):
        family, variant = CASES[name]
        return family.write(tmp_path_factory.mktemp(name), variant)

    return written
