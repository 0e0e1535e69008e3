"""Registers the compiled kernels with XLA on first use, or warns once that it cannot.

The kernels share a thread pool, in which the caller works too. A forward pass makes about 150 short
calls, so workers poll for 1 ms before they sleep. A second concurrent caller runs alone.
"""

import logging
import os
import threading
from functools import cache
from typing import TypeVar

import jax
import jax.numpy as jnp

from eaglejax.cpu.build import BuildError, load_library
from eaglejax.utils.system import allowed_cores, usable_cores

logger = logging.getLogger(__name__)

Arrays = TypeVar("Arrays")

PROJECT = "eaglejax_project"
PROJECT_EXPERTS = "eaglejax_project_experts"
PROJECT_PACKED = "eaglejax_project_packed"
ATTEND = "eaglejax_attend"
ZEROS = "eaglejax_zeros"

# Memory bandwidth runs out well before this, and more threads only add to the cost of a call.
MAX_THREADS = 16

_loading = threading.Lock()


def available() -> bool:
    """Whether the native kernels can run. The first call on a machine compiles them."""
    with _loading:
        return _register()


def is_active() -> bool:
    """Whether the kernels are available and the default back end is the CPU.

    Every platform's branch is traced, and an accelerator's host should not build them for that.
    """
    return jax.default_backend() == "cpu" and available()


def thread_count() -> int:
    """`EAGLEJAX_CPU_THREADS`, else the cores that this process may use, up to `MAX_THREADS`."""
    chosen = os.environ.get("EAGLEJAX_CPU_THREADS", "")
    if chosen.isdecimal() and int(chosen) > 0:
        return min(int(chosen), allowed_cores())
    return min(usable_cores(), MAX_THREADS)


@cache
def _register() -> bool:
    try:
        library = load_library()
    except BuildError as error:
        logger.warning("No native CPU kernels, so the slower XLA forms will run (%s)", error)
        return False
    library.eaglejax_use_threads(thread_count())
    for name in (PROJECT, PROJECT_EXPERTS, PROJECT_PACKED, ATTEND, ZEROS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return True


def lazy_zeros_like(arrays: Arrays) -> Arrays:
    """Make zeros like one device's `arrays` that, on a CPU, take no memory until written.

    Call it only once the kernels are available.
    """
    leaves, structure = jax.tree.flatten(arrays)
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    zeros = jax.lax.platform_dependent(
        cpu=lambda: list(jax.ffi.ffi_call(ZEROS, shapes)()),
        default=lambda: list(map(jnp.zeros_like, shapes)),
    )
    return jax.tree.unflatten(structure, zeros)
