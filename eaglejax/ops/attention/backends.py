"""Chooses the attention back end for a platform: a Pallas kernel, the native CPU kernel, or XLA.

A Pallas kernel's module is imported only when it is needed.
"""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType

import jax
from jaxtyping import Array

from eaglejax.cpu import attention as cpu
from eaglejax.cpu import native
from eaglejax.errors import EaglejaxError, unknown_name
from eaglejax.ops.attention import xla
from eaglejax.ops.attention.layout import AttentionMetadata, Pool, Widths
from eaglejax.ops.dispatch import (
    HOPPER_CAPABILITY,
    HOPPER_JAX,
    gpu_card,
    triton_unsupported_reason,
    warn_once,
)

Attend = Callable[[Array, Pool, AttentionMetadata, float], Array]

BACKENDS = ("auto", "xla", "tpu", "gpu", "mosaic")
WITHOUT_MOSAIC = "auto without mosaic"  # what `auto` becomes if that kernel fails its self-test
AUTOMATIC = ("auto", WITHOUT_MOSAIC)
# `auto` takes the first that can run. "gpu" is the Triton kernel.
PLATFORM_KERNELS = {"tpu": ("tpu",), "cuda": ("mosaic", "gpu"), "rocm": ("gpu",)}
KERNEL_MODULES = {"gpu": "triton"}  # the others have their kernel's name
KERNEL_DTYPES = {
    "cpu": ("bfloat16", "float32"),
    "tpu": ("bfloat16", "float32", "float8_e4m3fn"),
    "gpu": ("bfloat16", "float16", "float32", "float8_e4m3fn"),
}
MOSAIC_INTERPRETER_JAX = (0, 12, 1)


def check_backend(name: str) -> None:
    if name not in BACKENDS:
        raise unknown_name("attention backend", name, BACKENDS)


def choose(
    backend: str,
    platform: str,
    q: Array,
    pool: Pool,
    metadata: AttentionMetadata,
    value_size: int | None = None,
) -> Attend:
    """Return the attention function for `backend` on `platform`. Only the arrays' shapes matter.

    A kernel that is named on another platform than its own runs in Pallas's interpreter.
    `value_size` is None if each row is a key beside a value of the same width.
    """
    if compiled := kernel_on(platform, backend, q, pool, metadata, value_size):
        attend = kernel_attend(compiled)
    elif backend not in (*AUTOMATIC, "xla"):
        attend = partial(kernel_attend(backend), interpret=True)
    else:
        attend = _without_pallas(backend, platform, pool)
    return with_value_size(attend, value_size)


def with_value_size(attend: Callable[..., Array], value_size: int | None) -> Attend:
    return attend if value_size is None else partial(attend, value_size=value_size)


def _without_pallas(backend: str, platform: str, pool: Pool) -> Callable[..., Array]:
    if backend in AUTOMATIC and platform == "cpu" and pool.dtype in KERNEL_DTYPES["cpu"]:
        return _attend_natively if native.available() else xla.attend
    return xla.attend


def kernel_on(
    platform: str,
    backend: str,
    q: Array,
    pool: Pool,
    metadata: AttentionMetadata,
    value_size: int | None = None,
) -> str | None:
    """Name the Pallas kernel that the device would compile, if any.

    Raise if `backend` names a kernel that cannot run.
    """

    def why_not(kernel: str) -> str | None:
        return unsupported_reason(kernel, platform, q, pool, metadata, value_size)

    own = PLATFORM_KERNELS.get(platform, ())
    if backend in AUTOMATIC:
        trusted = (kernel for kernel in own if backend == "auto" or kernel != "mosaic")
        return _first_supported(trusted, why_not)
    if backend != "xla" and (reason := why_not(backend)):
        raise EaglejaxError(f"attention backend {backend!r} cannot run: {reason}; use 'auto'")
    return backend if backend in own else None


def writes_in_mosaic(backend: str, platform: str) -> bool:
    """Whether Mosaic GPU kernels write to the pools. A CPU interprets them only if asked to."""
    is_wanted = backend == "mosaic" or (backend == "auto" and platform == "cuda")
    if not is_wanted or jax.__version_info__ < HOPPER_JAX:
        return False
    return not (_import_error("mosaic") or _mosaic_unsupported_reason(platform))


def kernel_attend(kernel: str) -> Callable[..., Array]:
    return import_kernel(kernel).attend


def _first_supported(kernels: Iterable[str], why_not: Callable[[str], str | None]) -> str | None:
    causes = []
    for kernel in kernels:
        if not (reason := why_not(kernel)):
            return kernel
        causes.append(f"the {kernel!r} kernel: {reason}")
    if causes:
        warn_once(f"attention runs in plain XLA, not {'; nor '.join(causes)}")
    return None


def _attend_natively(
    q: Array, pool: Pool, metadata: AttentionMetadata, scale: float, value_size: int | None = None
) -> Array:
    return cpu.attend(q, pool, **vars(metadata), scale=scale, value_size=value_size)


def unsupported_reason(
    kernel: str,
    platform: str,
    q: Array,
    pool: Pool,
    metadata: AttentionMetadata,
    value_size: int | None,
) -> str | None:
    """Why `kernel` cannot run on these shapes, if it cannot."""
    if reason := _import_error(kernel):
        return reason
    module = import_kernel(kernel)
    if kernel == "mosaic":  # even its interpreter takes only what the card does
        reason = _mosaic_unsupported_reason(platform)
        return reason or module.unsupported_reason(q, pool, value_size)
    if kernel not in PLATFORM_KERNELS.get(platform, ()):
        return None  # the interpreter takes any shape
    if pool.dtype not in KERNEL_DTYPES[kernel]:
        return f"the cache is {pool.dtype}, not {' or '.join(KERNEL_DTYPES[kernel])}"
    if kernel == "gpu" and (reason := triton_unsupported_reason(platform, module.__name__)):
        return reason
    return module.unsupported_reason(pool, metadata, Widths.of(q, pool, value_size))


def _mosaic_unsupported_reason(platform: str) -> str | None:
    if platform == "cuda":  # cards after Hopper lack its matrix instruction
        card, capability = gpu_card()
        return None if capability == HOPPER_CAPABILITY else f"the {card} is not a Hopper GPU"
    if platform != "cpu" or jax.__version_info__ < MOSAIC_INTERPRETER_JAX:
        version = ".".join(map(str, MOSAIC_INTERPRETER_JAX))
        return f"it needs a Hopper GPU, or a CPU and the interpreter of JAX {version} or later"
    return None


def _import_error(kernel: str) -> str | None:
    try:
        import_kernel(kernel)
    except ImportError as error:
        return f"JAX {jax.__version__} lacks its Pallas back end ({error})"
    return None


def import_kernel(name: str) -> ModuleType:
    return importlib.import_module(f"eaglejax.pallas.attention.{KERNEL_MODULES.get(name, name)}")
