"""Paged tree attention: the one entry point, whose back end is chosen when it is lowered.

`layout.py` defines the inputs, `xla.py` is the reference, and `backends.py` makes the choice.
"""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Float

from eaglejax.ops.attention.backends import (
    AUTOMATIC,
    BACKENDS,
    PLATFORM_KERNELS,
    check_backend,
    choose,
)
from eaglejax.ops.attention.layout import AttentionMetadata, Pool, Widths
from eaglejax.ops.dispatch import platform_primitive

__all__ = ["BACKENDS", "check_backend", "paged_attention"]


@partial(jax.jit, static_argnames=("scale", "backend", "value_size"))
def paged_attention(
    q: Float[Array, "tokens heads head_size"],
    pool: Pool,
    visibility: AttentionMetadata,
    *,
    scale: float,
    backend: str = "auto",
    value_size: int | None = None,
) -> Float[Array, "tokens heads value_size"]:
    """Attend to a KV pool that already holds this step's keys and values. Padding gives zeros.

    Values are as wide as keys, unless `value_size` says otherwise; `layout.py` says where they lie.
    Slots and page-table entries that no query sees may hold anything. There is no gradient.
    """
    if backend not in AUTOMATIC:
        check_backend(backend)
    widths = Widths.of(q, pool, value_size)
    value_size = None if widths.is_halved else widths.value
    options = {"scale": scale, "backend": backend, "value_size": value_size}
    return _primitive.bind(q, pool, *jax.tree.leaves(visibility), **options)


def _attend(
    platform: str,
    q: Array,
    pool: Pool,
    *fields: Array,
    scale: float,
    backend: str,
    value_size: int | None,
) -> Array:
    metadata = AttentionMetadata(*fields)
    return choose(backend, platform, q, pool, metadata, value_size)(q, pool, metadata, scale)


def _result(q: Any, *_: Any, value_size: int | None, **__: Any) -> Any:
    return q.update(shape=(*q.shape[:-1], value_size or q.shape[-1]))


_primitive = platform_primitive(
    "paged_tree_attention",
    _result,
    {platform: partial(_attend, platform) for platform in ("cpu", *PLATFORM_KERNELS)},
)
