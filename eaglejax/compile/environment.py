"""What shapes a program besides its arguments: the machine, the settings and the code."""

import os
import platform
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import numpy as np

from eaglejax.compile.key import fingerprint
from eaglejax.compile.store import Key
from eaglejax.cores import usable_cores
from eaglejax.cpu import native
from eaglejax.cpu.build import describe_cpu
from eaglejax.gpu_options import GPU_OPTIONS, GRAPH_LOOPS

# XLA's options for the engine's steps. Programs get them through `step_options`, and so do keys.
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # XLA's default leaves half of AVX-512 unused
    "gpu": GPU_OPTIONS,
}
# XLA splits the loops between products over its own threads, which must first win a core from the
# native kernels' threads. With few cores to split them over, that costs more than it saves.
FEW_CORES, UNSPLIT_LOOPS = 4, {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

FLAG_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
# Listed, because which settings JAX has depends on which of its modules have been imported.
JAX_SETTINGS = (
    "jax_default_device",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_disable_jit",
    "jax_disable_most_optimizations",
    "jax_enable_x64",
    "jax_exec_time_optimization_effort",
    "jax_high_dynamic_range_gumbel",
    "jax_memory_fitting_effort",
    "jax_memory_fitting_level",
    "jax_optimization_level",
    "jax_pallas_enable_debug_checks",
    "jax_random_seed_offset",
    "jax_threefry_gpu_kernel_lowering",
    "jax_threefry_partitionable",
    "jax_use_shardy_partitioner",
    "jax_xla_profile_version",
)


def step_options(platform: str, graph_loops: bool = False) -> dict[str, Any]:
    """XLA's options for an engine step. `graph_loops` puts a GPU's loops in its CUDA graphs."""
    platform = "gpu" if platform in ("cuda", "rocm") else platform
    options = COMPILER_OPTIONS.get(platform, {})
    if platform == "gpu" and graph_loops:
        return options | GRAPH_LOOPS
    if platform == "cpu" and usable_cores() <= FEW_CORES:
        return options | UNSPLIT_LOOPS
    return options


def source_fingerprint(package: Path) -> str:
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".h", ".cc"))
    return fingerprint([(str(path.relative_to(package)), path.read_bytes()) for path in files])


# Read now: after an upgrade on disk, this process would still be running the old code.
SOURCE = source_fingerprint(Path(__file__).parent.parent)


def environment(device: Any) -> Key:
    """On a CPU this also registers the native kernels, without which no program would load."""
    settings = jax.config.values
    key = {
        "source": SOURCE,
        "python": platform.python_version(),
        **{module.__name__: module.__version__ for module in (jax, jaxlib, flax, np)},
        "backend": f"{device.platform} {device.client.platform_version}",
        "default_backend": jax.default_backend(),
        "device_kind": device.device_kind,
        "ambient_mesh": str(jax.sharding.get_abstract_mesh()),
        "compiler_options": repr(sorted(step_options(device.platform).items())),
        **{name: os.environ.get(name, "") for name in FLAG_VARIABLES},
        **{name: str(settings.get(name)) for name in JAX_SETTINGS},
    }
    if device.platform == "cpu":
        key["cpu"] = f"{os.cpu_count()} cores #{fingerprint(describe_cpu())}"
        key["native_kernels"] = str(native.available())
    return key
