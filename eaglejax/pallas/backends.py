"""Which back end runs on which platform. The kernels' modules are imported only when needed."""

import importlib
import logging
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import jax
from jaxtyping import Array

from eaglejax.cpu import attention as cpu
from eaglejax.cpu import native
from eaglejax.errors import EaglejaxError, unknown_name
from eaglejax.pallas import xla
from eaglejax.pallas.layout import Pool, Visibility

logger = logging.getLogger(__name__)

Attend = Callable[[Array, Pool, Visibility, float], Array]

BACKENDS = ("auto", "xla", "tpu", "gpu")
PLATFORM_KERNELS = {"tpu": "tpu", "cuda": "gpu", "rocm": "gpu"}
KERNEL_DTYPES = ("bfloat16", "float32")
TRITON_CAPABILITY = 8.0


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise unknown_name("attention backend", name, BACKENDS)


def choose(backend: str, platform: str, pool: Pool, seen: Visibility) -> Attend:
    """The function that serves `backend` on `platform`. Only the arguments' shapes matter."""
    if backend == "xla":
        return xla.attend
    if backend == "auto":
        return _fastest(platform, pool, seen)
    if obstacle := _obstacle(backend, platform, pool, seen):
        raise EaglejaxError(f"attention backend {backend!r} cannot run: {obstacle}; use 'auto'")
    if PLATFORM_KERNELS.get(platform) == backend:
        return _import_kernel(backend).attend
    return partial(_import_kernel(backend).attend, interpret=True)


def _fastest(platform: str, pool: Pool, seen: Visibility) -> Attend:
    if platform == "cpu":
        return (
            _attend_natively if pool.dtype in KERNEL_DTYPES and native.available() else xla.attend
        )
    kernel = PLATFORM_KERNELS[platform]
    if obstacle := _obstacle(kernel, platform, pool, seen):
        _warn_once(f"attention runs in plain XLA, not the {kernel.upper()} kernel: {obstacle}")
        return xla.attend
    return _import_kernel(kernel).attend


def _attend_natively(q: Array, pool: Pool, seen: Visibility, scale: float) -> Array:
    return cpu.attend(q, pool, **vars(seen), scale=scale)


def _obstacle(kernel: str, platform: str, pool: Pool, seen: Visibility) -> str | None:
    try:
        module = _import_kernel(kernel)
    except ImportError as error:
        return f"JAX {jax.__version__} lacks its Pallas back end ({error})"
    if PLATFORM_KERNELS.get(platform) != kernel:
        return None  # the interpreter takes any shape
    if pool.dtype not in KERNEL_DTYPES:
        return f"the cache is {pool.dtype}, not bfloat16 or float32"
    if platform == "cuda" and (card := _card_too_old_for_triton()):
        return f"the {card} is below compute capability {TRITON_CAPABILITY}"
    return module.obstacle(pool, seen)


def _import_kernel(name: str) -> ModuleType:
    return importlib.import_module(f"eaglejax.pallas.{name}")


def _card_too_old_for_triton() -> str | None:
    try:
        card = jax.local_devices(backend="cuda")[0]
    except RuntimeError:  # lowering ahead of time, on a machine without one
        return None
    return card.device_kind if float(card.compute_capability) < TRITON_CAPABILITY else None


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
