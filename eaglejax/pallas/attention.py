"""The one entry point of paged tree attention.

The back end depends on the platform, which JAX knows only when it lowers a program. Attention is
therefore a primitive whose lowering traces the chosen back end. `lax.platform_dependent` would
import and trace every kernel on every machine, and could not tell which fallback to report.
"""

from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array, Float

from eaglejax.pallas.backends import BACKENDS, PLATFORM_KERNELS, check_backend, choose
from eaglejax.pallas.layout import Pool, Visibility

__all__ = ["BACKENDS", "check_backend", "paged_attention"]


@partial(jax.jit, static_argnames=("scale", "backend"))
def paged_attention(
    q: Float[Array, "tokens heads head_size"],
    pool: Pool,
    visibility: Visibility,
    *,
    scale: float,
    backend: str = "auto",
) -> Float[Array, "tokens heads head_size"]:
    """Attend to a pool that already holds this step's keys and values. Padding gives zeros.

    Slots and page-table entries that no query sees may hold anything. There is no gradient.
    """
    check_backend(backend)
    return _primitive.bind(q, pool, *jax.tree.leaves(visibility), scale=scale, backend=backend)


def _attend(
    platform: str, q: Array, pool: Pool, *fields: Array, scale: float, backend: str
) -> Array:
    seen = Visibility(*fields)
    return choose(backend, platform, pool, seen)(q, pool, seen, scale)


def _attend_eagerly(*arrays: Array, **params: Any) -> Array:
    """Under `jax.disable_jit`, attention is one operation, compiled like any other."""
    with jax.disable_jit(False):
        return paged_attention(*arrays[:2], Visibility(*arrays[2:]), **params)


_primitive = Primitive("paged_tree_attention")
_primitive.def_impl(_attend_eagerly)
_primitive.def_abstract_eval(lambda q, *_, **__: q)
for _platform in ("cpu", *PLATFORM_KERNELS):
    _lowering = mlir.lower_fun(partial(_attend, _platform), multiple_results=False)
    mlir.register_lowering(_primitive, _lowering, platform=_platform)
