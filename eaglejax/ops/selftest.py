"""Checks a kernel against its XLA reference on the user's device, once for each shape.

A user's run may be the first that a kernel has had on that device, and a wrong kernel gives wrong
text with no other sign. Results are kept in the compile cache. Attention's self-test is in
`attention/selftest.py`; that of every other kernel is `kernel_failure`.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from eaglejax.compile.cache import mark_provisional
from eaglejax.compile.key import describe, environment, step_options
from eaglejax.compile.store import Store
from eaglejax.errors import one_line
from eaglejax.progress import reported
from eaglejax.quantised import FP8, QuantisedWeight

REGION = "selftest"  # of the compile cache
# Absolute, since results are of order 1. Float32 that a device rounds to 16 or 19 bits fails.
FINEST_TOLERANCE, TOLERANCE_EPSILONS = 1e-4, 4
CAUSE_LENGTH = 200
RETRY = "after `eaglejax cache clear` it is tried again"


class Fault(NamedTuple):
    """What a self-test found wrong with a kernel."""

    cause: str
    is_lasting: bool = True  # if not, it is not cached: the device may only have been full

    @classmethod
    def of_failed_run(cls, error: Exception) -> "Fault":
        return cls(f"does not run ({_summary(error)})", is_lasting=False)


class Case(Protocol):
    """A kernel's real work, cut down to a few blocks. It is hashable, and keys the result."""

    def __hash__(self) -> int: ...

    def arguments(self) -> tuple: ...

    @property
    def reference(self) -> Callable[..., Array]: ...


class MatmulCase(Case, Protocol):
    @property
    def tiling(self) -> Any: ...

    @property
    def out_dtype(self) -> str: ...


def random_weight(random: np.random.Generator, like: Any) -> Any:
    """Make a weight with the shapes and dtypes of `like`, whose products are of order 1.

    If it is quantised, every code occurs.
    """
    size = like.shape[-1] ** -0.5
    if not isinstance(like, QuantisedWeight):
        return (random.uniform(-1, 1, like.shape) * size).astype(like.dtype)
    bits, groups = random.integers(256, size=like.codes.shape, dtype=np.uint8), like.scales.shape
    if like.codes.dtype == FP8:
        bits[bits & 127 == 127] = 0  # NaN
    largest = 256 if like.codes.dtype == FP8 else 2 ** (like.bits - 1)
    scales = (random.uniform(0.25, 1, groups) * size / largest).astype(like.scales.dtype)
    zeros = None if like.zeros is None else random.integers(-8, 8, groups, np.int8)
    parts: Any = bits.view(like.codes.dtype), scales, zeros
    return QuantisedWeight(*parts)


def matmul_failure(title: str, multiply: Callable, case: MatmulCase, platform: str) -> str | None:
    """`kernel_failure` for a matmul, which takes the case's output dtype and tiling."""
    return kernel_failure(title, _with_tiling(multiply, case), case, platform)


@cache  # so that the test is given the same function each time
def _with_tiling(multiply: Callable, case: MatmulCase) -> Callable:
    return partial(multiply, dtype=case.out_dtype, tiling=case.tiling)


def case_failure(title: str, case: Any, platform: str) -> str | None:
    """`kernel_failure` for a case that has the kernel as its method `kernel`."""
    return kernel_failure(title, _own_kernel(case), case, platform)


@cache  # so that the test is given the same function each time
def _own_kernel(case: Any) -> Callable:
    return case.kernel


def kernel_failure(title: str, kernel: Callable, case: Case, platform: str) -> str | None:
    """Self-test a kernel, once for each device and case. Return why it failed, or None.

    This is called while a program is lowered, so it guards every caller, `score` included.
    """
    try:
        device = jax.local_devices(backend=platform)[0]
    except RuntimeError:  # ahead of time, on a machine without one
        return None
    if found := in_new_thread(_test_kernel, title, kernel, case, device):
        mark_provisional()  # keep the slow fallback out of the cache, so that every start warns
    return found


@cache
def _test_kernel(title: str, kernel: Callable, case: Case, device: Any) -> str | None:
    def attempt() -> Fault | None:
        return compare(kernel, case.reference, case.arguments(), device)

    found = cached_selftest(title, case, attempt, device, at_once=False)
    return found and f"{found} ({RETRY})"


def in_new_thread(test: Callable[..., str | None], *arguments: Any) -> str | None:
    """Call `test` in a new thread, which is outside whatever trace or mesh the caller is in."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(test, *arguments).result()


def cached_selftest(
    kernel: str, shape: Any, attempt: Callable[[], Fault | None], device: Any, at_once: bool = True
) -> str | None:
    """Run `attempt`, unless its result is in the compile cache. Return its failure, or None."""
    store, key = Store(), describe(kernel=kernel, shape=shape) | environment(device)
    can_store = store.open(REGION)
    if can_store and (stored := store.read(REGION, key)) is not None:
        return stored.decode() or None

    with reported(f"checking {kernel}", at_once):
        fault = attempt()
    failure = f"on the {device.device_kind}, {kernel} {fault.cause}" if fault else ""
    if can_store and (fault is None or fault.is_lasting):
        store.write(REGION, key, failure.encode())
    return failure or None


def compare(
    kernel: Callable[..., Array],
    reference: Callable[..., Array],
    case: tuple,
    device: Any,
    graph_loops: bool = False,
) -> Fault | None:
    """Run both functions on `case` and compare. Its first array's dtype sets the tolerance."""
    allowed = max(FINEST_TOLERANCE, TOLERANCE_EPSILONS * float(jnp.finfo(case[0].dtype).eps))
    arguments = jax.device_put((np.int32(2), *case), device)
    expected = np.asarray(_compiled(reference, arguments, {})(*arguments), np.float32)
    try:
        program = _compiled(kernel, arguments, step_options(device.platform, graph_loops))
    except Exception as error:  # each stage of a kernel's compiler has its own
        return Fault(
            f"does not compile ({_summary(error)})", "RESOURCE_EXHAUSTED" not in str(error)
        )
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
    """Compile `function` in a loop, as in decoding, where a GPU replays it from a CUDA graph."""

    def repeat(times: Array, first: Array, *others: Any) -> Array:
        traced = jax.jit(lambda *given: function(*given))  # once, for its shape and for the loop
        result = traced.eval_shape(first, *others)

        def once(_: Array, out: Array) -> Array:
            tied, _ = jax.lax.optimization_barrier((first, out))  # or XLA would hoist the call
            return traced(tied, *others)

        return jax.lax.fori_loop(0, times, once, jnp.zeros(result.shape, result.dtype))

    with jax.disable_jit(False):
        return jax.jit(repeat, compiler_options=options).lower(*arguments).compile()


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)[:CAUSE_LENGTH]}"
