"""One Mosaic GPU kernel that moves accepted KV in every layer's pool. `move_rows` is its reference.

A program takes one sequence and one KV head, and makes that sequence's moves in order. A row only
ever moves to an earlier slot, so none is overwritten before it is read.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from eaglejax.ops.attention.layout import Moves, Pool
from eaglejax.ops.attention.tiling import Index, divide
from eaglejax.pallas.attention.mosaic_jobs import Ref
from eaglejax.pallas.attention.mosaic_refs import interpreted, launch, load, store

THREADS = 128  # of a program; they share a row
TAIL = 64  # the columns that may be left over, as in latent attention's 576
POOLS_AT_ONCE = 16  # their loads overlap, and each takes registers


def fits(pool: Pool) -> bool:
    return pool.shape[-1] % TAIL == 0


def move_rows(pools: list[Pool], moves: Moves, interpret: Any = None) -> list[Pool]:
    if interpret is True:
        return interpreted(move_rows, pools, pools, moves)
    programs = (len(moves.starts) - 1) * pools[0].shape[1]
    return launch(_kernel, "move_accepted_kv", programs, moves, pools, interpret=interpret)[1]


def _kernel(moves: Moves, pools: list[Ref]) -> None:
    pages, kv_heads, _, _ = pools[0].shape
    sequence, head = divide(lax.axis_index("program"), kv_heads)
    start, end = moves.starts[sequence], moves.starts[sequence + 1]

    @pl.loop(jnp.maximum(start, end - moves.most), end)
    def move(token: Index) -> None:
        old_page, old_offset, page, offset = (ref[token] for ref in (*moves.old, *moves.new))
        old = jnp.minimum(jnp.maximum(old_page, 0), pages - 1), head, old_offset

        @pl.when((page >= 0) & (page < pages))
        def copy() -> None:
            for first in range(0, len(pools), POOLS_AT_ONCE):
                some = pools[first : first + POOLS_AT_ONCE]
                for pool, row in zip(some, [_read(pool.at[old]) for pool in some], strict=True):
                    store(pool.at[page, head, offset], row)


def _read(row: Ref) -> Array:
    """Load a row. Only one warp touches a column, so its moves need no barrier between them."""
    if row.shape[0] % THREADS == 0:
        return row[...]
    layout = plgpu.Layout.TILED(
        plgpu.Tiling(((TAIL,), (TAIL // 4,), (2,))),
        warp_dims=(-3,),
        lane_dims=(plgpu.Replicated(4), -2),
        vector_dim=-1,
    )
    return load(row, layout)
