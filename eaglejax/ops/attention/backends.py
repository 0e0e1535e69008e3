"""Which back end runs on which platform. The kernels' modules are imported only when needed."""

import importlib
import logging
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import ModuleType

import jax
from jaxtyping import Array

from eaglejax.cpu import attention as cpu
from eaglejax.cpu import native
from eaglejax.errors import EaglejaxError, unknown_name
from eaglejax.ops.attention import xla
from eaglejax.ops.attention.layout import AttentionMetadata, Pool

logger = logging.getLogger(__name__)

Attend = Callable[[Array, Pool, AttentionMetadata, float], Array]

BACKENDS = ("auto", "xla", "tpu", "gpu", "mosaic")
# `auto` takes the first that can run. "gpu" is the Triton kernel.
PLATFORM_KERNELS = {
    "tpu": ("tpu",),
    "cuda": ("gpu", "mosaic"),
    "rocm": ("gpu",),
}
KERNEL_MODULES = {"tpu": "tpu", "gpu": "triton", "mosaic": "mosaic"}
KERNEL_DTYPES = {
    "cpu": ("bfloat16", "float32"),
    "tpu": ("bfloat16", "float32"),
    "gpu": ("bfloat16", "float16", "float32"),
}
TRITON_CAPABILITY = 8.0
HOPPER_CAPABILITY = 9.0  # later cards lack its matrix instruction
CAPABILITIES = {"V100": 7.0, "T4": 7.5, "H100": 9.0, "H200": 9.0, "H800": 9.0}
MOSAIC_INTERPRETER_JAX = (0, 12, 1)
HALVES_ONLY = "it reads only keys beside values of the same width, which latent attention lacks"


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise unknown_name("attention backend", name, BACKENDS)


def choose(
    backend: str, platform: str, pool: Pool, seen: AttentionMetadata, own_values: int | None = None
) -> Attend:
    """The function that serves `backend` on `platform`. Only the arguments' shapes matter.

    `own_values` is the width of the values, where they are not the second half of each row.
    """
    if own_values is not None:
        refuse_kernel(backend)
        if backend == "auto" and platform in PLATFORM_KERNELS:
            kernel = PLATFORM_KERNELS[platform][0]
            warn_once(f"attention runs in plain XLA, not the {kernel!r} kernel: {HALVES_ONLY}")
        return partial(_without_pallas(backend, platform, pool), value_size=own_values)
    if own := kernel_on(platform, backend, pool, seen):
        return kernel_attend(own)
    if backend not in ("auto", "xla"):
        return partial(_import_kernel(backend).attend, interpret=True)
    return _without_pallas(backend, platform, pool)


def refuse_kernel(backend: str) -> None:
    """For rows that are not cut in halves. No Pallas kernel reads those, even interpreted."""
    if backend not in ("auto", "xla"):
        raise _cannot_run(backend, HALVES_ONLY)


def _cannot_run(backend: str, unsupported_reason: str) -> EaglejaxError:
    return EaglejaxError(
        f"attention backend {backend!r} cannot run: {unsupported_reason}; use 'auto'"
    )


def _without_pallas(backend: str, platform: str, pool: Pool) -> Callable[..., Array]:
    if backend == "auto" and platform == "cpu" and pool.dtype in KERNEL_DTYPES["cpu"]:
        return _attend_natively if native.available() else xla.attend
    return xla.attend


def kernel_on(platform: str, backend: str, pool: Pool, seen: AttentionMetadata) -> str | None:
    """Which Pallas kernel the device itself would run, if any. A named one that cannot raises."""
    own = PLATFORM_KERNELS.get(platform, ())
    if backend == "auto":
        return _first_able(own, platform, pool, seen)
    if backend != "xla" and (
        unsupported_reason := _unsupported_reason(backend, platform, pool, seen)
    ):
        raise _cannot_run(backend, unsupported_reason)
    return backend if backend in own else None


def kernel_attend(kernel: str) -> Attend:
    return _import_kernel(kernel).attend


def _first_able(
    kernels: Iterable[str], platform: str, pool: Pool, seen: AttentionMetadata
) -> str | None:
    causes = []
    for kernel in kernels:
        if not (unsupported_reason := _unsupported_reason(kernel, platform, pool, seen)):
            return kernel
        causes.append(f"the {kernel!r} kernel: {unsupported_reason}")
    if causes:
        warn_once(f"attention runs in plain XLA, not {'; nor '.join(causes)}")
    return None


def _attend_natively(
    q: Array, pool: Pool, seen: AttentionMetadata, scale: float, value_size: int | None = None
) -> Array:
    return cpu.attend(q, pool, **vars(seen), scale=scale, value_size=value_size)


def _unsupported_reason(
    kernel: str, platform: str, pool: Pool, seen: AttentionMetadata
) -> str | None:
    try:
        module = _import_kernel(kernel)
    except ImportError as error:
        return f"JAX {jax.__version__} lacks its Pallas back end ({error})"
    if kernel == "mosaic":  # even its interpreter takes only what the card does
        return _mosaic_unsupported_reason(platform) or module.unsupported_reason(pool, seen)
    if kernel not in PLATFORM_KERNELS.get(platform, ()):
        return None  # the interpreter takes any shape
    if pool.dtype not in KERNEL_DTYPES[kernel]:
        return f"the cache is {pool.dtype}, not {' or '.join(KERNEL_DTYPES[kernel])}"
    if kernel == "gpu" and (
        unsupported_reason := triton_unsupported_reason(platform, module.__name__)
    ):
        return unsupported_reason
    return module.unsupported_reason(pool, seen)


def triton_unsupported_reason(platform: str, module: str) -> str | None:
    """Why the Triton kernel in that module cannot run here, whatever its arguments."""
    if platform == "cuda":
        card, capability = gpu_card()
        if capability < TRITON_CAPABILITY:
            return f"the {card} is below compute capability {TRITON_CAPABILITY}"
    try:
        importlib.import_module(module)
    except ImportError as error:
        return f"JAX {jax.__version__} lacks Pallas's Triton back end ({error})"
    return None


def _mosaic_unsupported_reason(platform: str) -> str | None:
    if platform == "cuda":
        card, capability = gpu_card()
        return None if capability == HOPPER_CAPABILITY else f"the {card} is not a Hopper GPU"
    if platform != "cpu" or jax.__version_info__ < MOSAIC_INTERPRETER_JAX:
        version = ".".join(map(str, MOSAIC_INTERPRETER_JAX))
        return f"it needs a Hopper GPU, or a CPU and the interpreter of JAX {version} or later"
    return None


def _import_kernel(name: str) -> ModuleType:
    return importlib.import_module(f"eaglejax.pallas.attention.{KERNEL_MODULES[name]}")


def gpu_card() -> tuple[str, float]:
    """The name and compute capability of the GPU that is being lowered for."""
    try:
        card = jax.local_devices(backend="cuda")[0]
    except RuntimeError:  # ahead of time, on a machine without one: only a mesh can name it
        target = jax.sharding.get_abstract_mesh().abstract_device
        name = target.device_kind if target else "unnamed GPU"
        known = (capability for model, capability in CAPABILITIES.items() if model in name)
        return name, next(known, TRITON_CAPABILITY)
    return card.device_kind, float(card.compute_capability)


@cache
def warn_once(message: str) -> None:
    logger.warning(message)
