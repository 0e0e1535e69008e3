"""The compile cache's keys: everything that shapes a program, as named lines of text.

`describe` covers a program's arguments, and `environment` the machine, the settings and the code.
A config's fields are read from its type, so a new field is covered without being listed here.
"""

import hashlib
import os
import platform
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from eaglejax.compile.options import GPU_OPTIONS, GRAPH_LOOPS
from eaglejax.compile.store import Key
from eaglejax.cpu import native
from eaglejax.cpu.build import describe_cpu
from eaglejax.utils.system import usable_cores

Lines = Iterator[tuple[str, str]]

# XLA's options for the engine's steps. Programs get them through `step_options`, and so do keys.
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # XLA's default leaves half of AVX-512 unused
    # That pass counts a pool twice if it is updated twice in place, and adds kernels to save room.
    "gpu": GPU_OPTIONS | {"xla_disable_hlo_passes": "rematerialization"},
}
# XLA splits the loops between matmuls over its own threads, which must first win a core from the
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


def describe(**values: Any) -> Key:
    """Flatten values into a key, such as `{"settings.largest.depth": "5", ...}`.

    An array gives its dtype, shape and sharding, but not its contents.
    """
    return dict(line for name, value in values.items() for line in _lines(name, value))


def fingerprint(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _lines(name: str, value: Any) -> Lines:
    if isinstance(value, nnx.Module):
        yield from _model_lines(name, value)
    elif is_dataclass(value):
        yield name, type(value).__qualname__
        for field in fields(value):
            yield from _lines(f"{name}.{field.name}", getattr(value, field.name))
    elif isinstance(value, tuple | list):
        yield from _item_lines(name, value)
    elif hasattr(value, "dtype") and hasattr(value, "shape"):
        yield name, _array(value)
    else:
        yield name, value if isinstance(value, str) else repr(value)


def _model_lines(name: str, model: Any) -> Lines:
    """Describe a model's config field by field, and its hundreds of weights in one line."""
    yield from _lines(name, model.config)
    weights, structure = jax.tree.flatten(model)
    dtypes = ", ".join(sorted({str(weight.dtype) for weight in weights}))
    yield f"{name}.weights", f"{dtypes} #{fingerprint((structure, [*map(_array, weights)]))}"


def _item_lines(name: str, items: tuple | list) -> Lines:
    if all(isinstance(item, int | float | str) for item in items):
        yield name, repr(items)
        return
    yield name, f"{len(items)} items"
    each = [list(_lines("", item)) for item in items]
    alike = all(lines == each[0] for lines in each)  # as most models' layers are
    for index, lines in [("*", each[0])] if alike else enumerate(each):
        yield from ((f"{name}[{index}]{rest}", text) for rest, text in lines)


def _array(array: Any) -> str:
    weak = "weak " if getattr(array, "weak_type", False) else ""
    return f"{weak}{array.dtype}{list(array.shape)}{_placement(getattr(array, 'sharding', None))}"


def _placement(sharding: Any) -> str:
    if sharding is None:
        return ""
    if not isinstance(sharding, NamedSharding):
        first, *others = sharding.device_set
        return f" on {sharding}" if others else f" in {sharding.memory_kind} {first.id}"
    spec = list(sharding.spec)
    while spec and spec[-1] is None:  # two spellings of one layout
        spec.pop()
    devices = np.ravel(sharding.mesh.device_ids).tolist()  # type: ignore[union-attr]
    return f" split {spec} over {sharding.mesh.abstract_mesh} of {devices} {sharding.memory_kind}"


def step_options(platform: str, graph_loops: bool = False) -> dict[str, Any]:
    """Return XLA's options for an engine step. `graph_loops` puts loops in CUDA graphs."""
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


# Read at import: after an upgrade on disk, this process would still be running the old code.
SOURCE = source_fingerprint(Path(__file__).parent.parent)


def environment(device: Any) -> Key:
    """Describe the code, the libraries, the device and the compiler's settings.

    On a CPU this also registers the native kernels, without which no program would load.
    """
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
