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

from eaglejax.compile.environment import environment
from eaglejax.compile.key import describe
from eaglejax.compile.store import Store
from eaglejax.errors import EaglejaxError, one_line
from eaglejax.pallas import xla
from eaglejax.pallas.backends import PLATFORM_KERNELS, Attend, kernel_attend, kernel_on
from eaglejax.pallas.trial_cases import AttentionShape, trial_cases
from eaglejax.progress import reported

log = logging.getLogger(__name__)

REGION = "trial"  # of the compile cache
PASSED = ""
# No value exceeds 1. Float32 that a device had rounded to 16 or 19 bits would miss the first.
FINEST_TOLERANCE, TOLERANCE_EPSILONS = 1e-4, 4
CAUSE_LENGTH = 200
RETRY = "after `eaglejax cache clear` it is tried again"


class Verdict(NamedTuple):
    cause: str
    is_lasting: bool = True


def proven_backend(backend: str, shapes: Iterable[AttentionShape], device: Any) -> str:
    """`backend`, unless its kernel fails on `device`: then "xla" for "auto", or else an error."""
    if backend == "xla" or _platform(device) not in PLATFORM_KERNELS:
        return backend
    return _proven(backend, tuple(dict.fromkeys(shapes)), device)


@cache
def _proven(backend: str, shapes: tuple[AttentionShape, ...], device: Any) -> str:
    # A new thread is outside whatever trace or mesh the caller is in.
    with ThreadPoolExecutor(1) as thread:
        faults = (thread.submit(_fault, backend, shape, device).result() for shape in shapes)
        fault = next(filter(None, faults), PASSED)
    if fault == PASSED:
        return backend
    if backend != "auto":
        raise EaglejaxError(f"{fault}; use attention_backend 'auto' ({RETRY})")
    log.warning("attention runs in plain XLA: %s (%s)", fault, RETRY)
    return "xla"


def _fault(backend: str, shape: AttentionShape, device: Any) -> str:
    cases = list(trial_cases(shape))
    if (kernel := kernel_on(_platform(device), backend, *cases[0][1:])) is None:
        return PASSED
    store, key = Store(), describe(kernel=kernel, shape=shape) | environment(device)
    is_kept = store.open(REGION)
    if is_kept and (stored := store.read(REGION, key)) is not None:
        return stored.decode()

    with reported(f"checking the {kernel!r} attention kernel"):
        trials = (_trial(kernel_attend(kernel), jax.device_put(case, device)) for case in cases)
        cause, is_lasting = next((each for each in trials if each.cause), Verdict(PASSED))
    fault = cause and f"on the {device.device_kind}, the {kernel!r} kernel {cause}"
    if is_kept and is_lasting:
        store.write(REGION, key, fault.encode())
    return fault


def _trial(attend: Attend, arguments: tuple) -> Verdict:
    expected = np.asarray(_compiled(xla.attend, arguments)(*arguments), np.float32)
    try:
        program = _compiled(attend, arguments)
    except Exception as error:  # each stage of a kernel's compiler has its own
        return Verdict(f"does not compile ({_brief(error)})")
    try:
        found = np.asarray(program(*arguments), np.float32)
    except jax.errors.JaxRuntimeError as error:  # the device may just be full
        return Verdict(f"does not run ({_brief(error)})", is_lasting=False)
    eps = float(jnp.finfo(arguments[0].dtype).eps)
    gap, allowed = np.abs(found - expected).max(), max(FINEST_TOLERANCE, TOLERANCE_EPSILONS * eps)
    if gap <= allowed:  # which NaN is not
        return Verdict(PASSED)
    return Verdict(f"differs from the reference by {gap:.2g}; rounding explains {allowed:.2g}")


def _compiled(attend: Attend, arguments: tuple) -> jax.stages.Compiled:
    scale = arguments[0].shape[-1] ** -0.5
    with jax.disable_jit(False):
        jitted = jax.jit(lambda q, pool, seen: attend(q, pool, seen, scale))
        return jitted.lower(*arguments).compile()


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)[:CAUSE_LENGTH]}"


def _platform(device: Any) -> str:
    """As lowering names it: "cuda" or "rocm", where the device says only "gpu"."""
    return next(name for name, client in backends().items() if client is device.client)
