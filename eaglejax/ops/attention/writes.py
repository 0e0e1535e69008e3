"""The operations that write to KV pools. Each is one kernel on Hopper, and plain XLA elsewhere.

As with attention, the choice is made when the program is lowered. A kernel is used only after it
has passed its self-test, in `write_selftest.py`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from eaglejax.ops.attention import backends, paged_attention
from eaglejax.ops.attention.layout import (
    AttentionMetadata,
    Moves,
    Places,
    Pool,
    move_rows,
    write_rows,
)
from eaglejax.ops.attention.norm_rope import Heads, NormRope
from eaglejax.ops.attention.write_selftest import MoveCase, WriteCase, passes
from eaglejax.ops.dispatch import platform_primitive

QKV = tuple[Heads, Heads, Heads]
PLATFORMS = "cpu", *backends.PLATFORM_KERNELS


@partial(jax.jit, static_argnames=("scale", "backend"))
def norm_rope_attention(
    qkv: QKV,
    norm_rope: NormRope,
    pool: Pool,
    places: Places,
    metadata: AttentionMetadata,
    *,
    scale: float,
    backend: str = "auto",
) -> tuple[Heads, Pool]:
    """Apply `norm_rope` to a layer's projections, write the KV at `places`, and attend.

    A page past the pool's end drops that write. The pool is updated in place if it is donated.
    """
    arrays, tree = jax.tree.flatten((qkv, norm_rope, pool, places, metadata))
    attended, pool = _attention.bind(*arrays, tree=tree, scale=scale, backend=backend)
    return attended, pool


def _lower_attention(
    platform: str, *arrays: Array, tree: Any, scale: float, backend: str
) -> tuple[Heads, Pool]:
    (q, k, v), norm_rope, pool, places, metadata = operands = tree.unflatten(arrays)
    if (
        backends.writes_in_mosaic(backend, platform)
        and not backends.import_kernel("mosaic").unsupported_reason(q, pool)
        and backends.import_kernel("mosaic_write").fits(q, norm_rope)
        and passes(WriteCase.of(q, norm_rope, pool), platform)
    ):
        attend = backends.import_kernel("mosaic").norm_rope_attend
        return attend(*operands, scale, interpret=platform == "cpu")
    pool = write_rows(pool, *places, *norm_rope.keys_and_values(k, v))
    return paged_attention(norm_rope.queries(q), pool, metadata, scale=scale, backend=backend), pool


def _attention_results(*arrays: Any, tree: Any, **__: Any) -> list[Any]:
    (q, _, _), _, pool, _, _ = tree.unflatten(arrays)
    return [q, pool]


def move_in_pools(pools: list[Pool], moves: Moves, backend: str) -> list[Pool]:
    """Make the same moves in each pool, in place if the pools are donated."""
    arrays, tree = jax.tree.flatten((pools, moves))
    return list(_move.bind(*arrays, tree=tree, backend=backend))


def _lower_move(platform: str, *arrays: Array, tree: Any, backend: str) -> list[Pool]:
    pools, moves = tree.unflatten(arrays)
    kernel = backends.writes_in_mosaic(backend, platform) and backends.import_kernel("mosaic_move")

    def move(_: Array, pools: list[Pool]) -> list[Pool]:
        if kernel and kernel.fits(pools[0]) and passes(MoveCase.of(pools), platform):
            return kernel.move_rows(pools, moves, interpret=platform == "cpu")
        return [move_rows(pool, *moves.old, *moves.new) for pool in pools]

    # Most steps move nothing. A loop of zero or one iterations skips them, and copies no pool.
    # The kernel needs it too: otherwise XLA counts each pool twice, and recomputes matmuls to fit.
    any_moves = (moves.new[0] < len(pools[0])).any()
    return jax.lax.fori_loop(0, any_moves.astype(jnp.int32), move, pools)


_attention = platform_primitive(
    "norm_rope_attention",
    _attention_results,
    {platform: partial(_lower_attention, platform) for platform in PLATFORMS},
    multiple_results=True,
)
_move = platform_primitive(
    "move_in_pools",
    lambda *arrays, tree, backend: tree.unflatten(arrays)[0],
    {platform: partial(_lower_move, platform) for platform in PLATFORMS},
    multiple_results=True,
)
