"""Settings for every test. They must be in place before JAX is imported."""

import atexit
import contextlib
import glob
import importlib.metadata
import importlib.util
import os
import shutil
import tempfile
from functools import cache

import pytest

with contextlib.suppress(ImportError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

if not os.environ.get("EAGLEJAX_CACHE_DIR"):
    # Never the user's own. Workers and subprocesses inherit it, and reuse each other's programs.
    os.environ["EAGLEJAX_CACHE_DIR"] = tempfile.mkdtemp(prefix="eaglejax-tests-")
    atexit.register(shutil.rmtree, os.environ["EAGLEJAX_CACHE_DIR"], ignore_errors=True)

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
    # XLA's older emitters compile a quarter sooner. Only `make test` asks, for its tiny models.
    if os.environ.get("QUICK_EMITTERS") and importlib.metadata.version("jaxlib") == "0.10.2":
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
elif not glob.glob("/dev/accel*") + glob.glob("/dev/vfio/[0-9]*"):  # libtpu, but no TPU
    os.environ.update(
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_LOG_DIR="disabled",
        JAX_PLATFORMS="cpu",
    )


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
