"""The one entry point of paged tree attention. Its back end is chosen when it is lowered."""

from functools import partial

import jax
from jaxtyping import Array, Float

from eaglejax.pallas.backends import BACKENDS, PLATFORM_KERNELS, check_backend, choose
from eaglejax.pallas.layout import Pool, Visibility
from eaglejax.pallas.primitives import chosen_late

__all__ = ["BACKENDS", "check_backend", "paged_attention"]


@partial(jax.jit, static_argnames=("scale", "backend", "value_size"))
def paged_attention(
    q: Float[Array, "tokens heads head_size"],
    pool: Pool,
    visibility: Visibility,
    *,
    scale: float,
    backend: str = "auto",
    value_size: int | None = None,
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


_primitive = chosen_late(
    "paged_tree_attention",
    lambda q, *_, **__: q,
    {platform: partial(_attend, platform) for platform in ("cpu", *PLATFORM_KERNELS)},
)
