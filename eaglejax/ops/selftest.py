"""A kernel proves itself against the XLA reference, once for each device and shape.

A user's run may be the first that a kernel has had on that device, and a wrong one gives wrong
text with no other sign.

The trial of a kernel that multiplies, once for each device, format and tiling.

It takes place while a program is lowered, so it guards every caller, `score` included.
"""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import backends
from jaxtyping import Array

from eaglejax.compile.cache import mark_provisional
from eaglejax.compile.key import describe, environment, step_options
from eaglejax.compile.store import Store
from eaglejax.errors import EaglejaxError, one_line
from eaglejax.ops.attention import xla
from eaglejax.ops.attention.backends import (
    PLATFORM_KERNELS,
    Attend,
    kernel_attend,
    kernel_on,
    refuse_kernel,
)
from eaglejax.ops.attention.selftest import AttentionShape, selftest_cases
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

    @classmethod
    def of_failed_run(cls, error: Exception) -> "Fault":
        return cls(f"does not run ({_brief(error)})", is_lasting=False)


def checked_backend(
    backend: str, shapes: Iterable[AttentionShape], device: Any, graph_loops: bool = False
) -> str:
    """`backend`, unless its kernel fails on `device`: then "xla" for "auto", or else an error.

    With `graph_loops`, it is tried in a loop that a CUDA graph captures, as the engine will run it.
    """
    has_kernel = _platform(device) in PLATFORM_KERNELS
    if backend == "xla" or (backend == "auto" and not has_kernel):
        return backend
    distinct = tuple(dict.fromkeys(shapes))
    halved = tuple(shape for shape in distinct if shape.is_halved)  # no kernel serves the others
    if halved != distinct:
        refuse_kernel(backend)
    return _proven(backend, halved, device, graph_loops) if has_kernel else backend


@cache
def _proven(
    backend: str, shapes: tuple[AttentionShape, ...], device: Any, graph_loops: bool
) -> str:
    for shape in shapes:
        failure = apart(_failure, backend, shape, device, graph_loops)
        if failure and backend != "auto":
            raise EaglejaxError(f"{failure}; use attention_backend 'auto' ({RETRY})")
        if failure:
            log.warning("attention runs in plain XLA: %s (%s)", failure, RETRY)
            return "xla"
    return backend


def apart(trial: Callable[..., str | None], *arguments: Any) -> str | None:
    """In a new thread, which is outside whatever trace or mesh the caller is in."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(trial, *arguments).result()


def _failure(backend: str, shape: AttentionShape, device: Any, graph_loops: bool) -> str | None:
    """Why the kernel that `backend` means cannot be trusted, if it cannot."""
    _, pool, seen = next(selftest_cases(shape))
    if (kernel := kernel_on(_platform(device), backend, pool, seen)) is None:
        return None

    def attempt() -> Fault | None:
        attend, reference = _scaled(kernel_attend(kernel)), _scaled(xla.attend)
        cases = selftest_cases(shape)
        faults = (compare(attend, reference, case, device, graph_loops) for case in cases)
        return next(filter(None, faults), None)

    return cached_selftest(f"the {kernel!r} kernel", (shape, graph_loops), attempt, device)


def _scaled(attend: Attend) -> Callable[..., Array]:
    return lambda q, pool, seen: attend(q, pool, seen, q.shape[-1] ** -0.5)


def cached_selftest(
    kernel: str, shape: Any, attempt: Callable[[], Fault | None], device: Any, at_once: bool = True
) -> str | None:
    """What `attempt` finds wrong, or found in an earlier process."""
    store, key = Store(), describe(kernel=kernel, shape=shape) | environment(device)
    is_kept = store.open(REGION)
    if is_kept and (stored := store.read(REGION, key)) is not None:
        return stored.decode() or None

    with reported(f"checking {kernel}", at_once):
        fault = attempt()
    failure = f"on the {device.device_kind}, {kernel} {fault.cause}" if fault else ""
    if is_kept and (fault is None or fault.is_lasting):
        store.write(REGION, key, failure.encode())
    return failure or None


def compare(
    kernel: Callable[..., Array],
    reference: Callable[..., Array],
    case: tuple,
    device: Any,
    graph_loops: bool = False,
) -> Fault | None:
    """The first of the arguments sets the tolerance, by its dtype."""
    allowed = max(FINEST_TOLERANCE, TOLERANCE_EPSILONS * float(jnp.finfo(case[0].dtype).eps))
    arguments = jax.device_put((np.int32(2), *case), device)
    expected = np.asarray(_compiled(reference, arguments, {})(*arguments), np.float32)
    try:
        program = _compiled(kernel, arguments, step_options(device.platform, graph_loops))
    except Exception as error:  # each stage of a kernel's compiler has its own
        return Fault(f"does not compile ({_brief(error)})", "RESOURCE_EXHAUSTED" not in str(error))
    try:
        gap = np.abs(np.asarray(program(*arguments), np.float32) - expected).max()
    except jax.errors.JaxRuntimeError as error:
        return Fault.of_failed_run(error)
    if np.isnan(gap) or gap > allowed:
        return Fault(f"differs from the reference by {gap:.2g}; rounding explains {allowed:.2g}")
    return None


def _compiled(
    function: Callable[..., Array], arguments: tuple, options: dict[str, Any]
) -> jax.stages.Compiled:
    """In a loop, as it will serve: there a GPU replays it from a CUDA graph."""

    def repeat(times: Array, first: Array, *others: Any) -> Array:
        traced = jax.jit(lambda *given: function(*given))  # once, for its shape and for the loop
        result = traced.eval_shape(first, *others)

        def once(_: Array, out: Array) -> Array:
            tied, _ = jax.lax.optimization_barrier((first, out))  # or it would leave the loop
            return traced(tied, *others)

        return jax.lax.fori_loop(0, times, once, jnp.zeros(result.shape, result.dtype))

    with jax.disable_jit(False):
        return jax.jit(repeat, compiler_options=options).lower(*arguments).compile()


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)[:CAUSE_LENGTH]}"


def _platform(device: Any) -> str:
    """As lowering names it: "cuda" or "rocm", where the device says only "gpu"."""
    return next(name for name, client in backends().items() if client is device.client)


Multiply = Callable[..., Array]


class Case(Protocol):
    """A real product, cut down to a few blocks. It is hashable, and is the verdict's key."""

    @property
    def tiling(self) -> Any: ...

    @property
    def out_dtype(self) -> str: ...

    def arguments(self) -> tuple: ...

    def reference(self, *arguments: Any) -> Array: ...


def failure(title: str, multiply: Multiply, case: Case, platform: str) -> str | None:
    """Why `multiply` cannot be trusted with such products, if it cannot."""
    try:
        device = jax.local_devices(backend=platform)[0]
    except RuntimeError:  # ahead of time, on a machine without one
        return None
    if found := apart(_matmul_failure, title, multiply, case, device):
        mark_provisional()  # or a later run would load the slow form, with no word of why
    return found


@cache
def _matmul_failure(title: str, multiply: Multiply, case: Case, device: Any) -> str | None:
    def attempt() -> Fault | None:
        kernel = partial(multiply, dtype=case.out_dtype, tiling=case.tiling)
        return compare(kernel, case.reference, case.arguments(), device)

    found = cached_selftest(title, case, attempt, device, at_once=False)
    return found and f"{found} ({RETRY})"
