"""A kernel proves itself against the XLA reference, once for each device and shape.

A user's run may be the first that a kernel has had on that device, and a wrong one gives wrong
text with no other sign.
"""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import backends
from jaxtyping import Array

from eaglejax.compile.environment import environment, step_options
from eaglejax.compile.key import describe
from eaglejax.compile.store import Store
from eaglejax.errors import EaglejaxError, one_line
from eaglejax.pallas import xla
from eaglejax.pallas.backends import PLATFORM_KERNELS, Attend, kernel_attend, kernel_on
from eaglejax.pallas.layout import Pool, Visibility
from eaglejax.pallas.trial_cases import AttentionShape, trial_cases
from eaglejax.progress import reported

log = logging.getLogger(__name__)

REGION = "trial"  # of the compile cache
# No value exceeds 1. Float32 that a device had rounded to 16 or 19 bits would miss the first.
FINEST_TOLERANCE, TOLERANCE_EPSILONS = 1e-4, 4
CAUSE_LENGTH = 200
RETRY = "after `eaglejax cache clear` it is tried again"


class Fault(NamedTuple):
    cause: str
    is_lasting: bool = True  # if not, the device may only have been full


def proven_backend(backend: str, shapes: Iterable[AttentionShape], device: Any) -> str:
    """`backend`, unless its kernel fails on `device`: then "xla" for "auto", or else an error."""
    if backend == "xla" or _platform(device) not in PLATFORM_KERNELS:
        return backend
    return _proven(backend, tuple(dict.fromkeys(shapes)), device)


@cache
def _proven(backend: str, shapes: tuple[AttentionShape, ...], device: Any) -> str:
    for shape in shapes:
        # A new thread is outside whatever trace or mesh the caller is in.
        with ThreadPoolExecutor(1) as thread:
            failure = thread.submit(_failure, backend, shape, device).result()
        if failure and backend != "auto":
            raise EaglejaxError(f"{failure}; use attention_backend 'auto' ({RETRY})")
        if failure:
            log.warning("attention runs in plain XLA: %s (%s)", failure, RETRY)
            return "xla"
    return backend


def _failure(backend: str, shape: AttentionShape, device: Any) -> str | None:
    """Why the kernel that `backend` means cannot be trusted, if it cannot."""
    _, pool, seen = next(trial_cases(shape))
    if (kernel := kernel_on(_platform(device), backend, pool, seen)) is None:
        return None
    store, key = Store(), describe(kernel=kernel, shape=shape) | environment(device)
    is_kept = store.open(REGION)
    if is_kept and (stored := store.read(REGION, key)) is not None:
        return stored.decode() or None

    with reported(f"checking the {kernel!r} attention kernel"):
        fault = _try(kernel_attend(kernel), shape, device)
    failure = f"on the {device.device_kind}, the {kernel!r} kernel {fault.cause}" if fault else ""
    if is_kept and (fault is None or fault.is_lasting):
        store.write(REGION, key, failure.encode())
    return failure or None


def _try(attend: Attend, shape: AttentionShape, device: Any) -> Fault | None:
    allowed = max(FINEST_TOLERANCE, TOLERANCE_EPSILONS * float(jnp.finfo(shape.dtype).eps))
    for case in trial_cases(shape):
        arguments = jax.device_put((np.int32(2), *case), device)
        expected = np.asarray(_compiled(xla.attend, arguments, {})(*arguments), np.float32)
        try:
            program = _compiled(attend, arguments, step_options(device.platform))
        except Exception as error:  # each stage of a kernel's compiler has its own
            is_lasting = "RESOURCE_EXHAUSTED" not in str(error)
            return Fault(f"does not compile ({_brief(error)})", is_lasting)
        try:
            gap = np.abs(np.asarray(program(*arguments), np.float32) - expected).max()
        except jax.errors.JaxRuntimeError as error:
            return Fault(f"does not run ({_brief(error)})", is_lasting=False)
        if np.isnan(gap) or gap > allowed:
            return Fault(
                f"differs from the reference by {gap:.2g}; rounding explains {allowed:.2g}"
            )
    return None


def _compiled(attend: Attend, arguments: tuple, options: dict[str, Any]) -> jax.stages.Compiled:
    """In a loop, as it will serve: there a GPU replays it from a CUDA graph."""

    def repeat(times: Array, q: Array, pool: Pool, seen: Visibility) -> Array:
        def once(_: Array, out: Array) -> Array:
            tied, _ = jax.lax.optimization_barrier((q, out))  # or it would move out of the loop
            return attend(tied, pool, seen, q.shape[-1] ** -0.5)

        return jax.lax.fori_loop(0, times, once, jnp.zeros_like(q))

    with jax.disable_jit(False):
        return jax.jit(repeat, compiler_options=options).lower(*arguments).compile()


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)[:CAUSE_LENGTH]}"


def _platform(device: Any) -> str:
    """As lowering names it: "cuda" or "rocm", where the device says only "gpu"."""
    return next(name for name, client in backends().items() if client is device.client)
