"""One Mosaic GPU kernel for the heads' norms, RoPE and the KV write. `NormRope` is its reference.

A program takes one token's KV head and the group of query heads that share it. A warp holds whole
heads, so it needs no shared memory. It stores the queries as the rows that attention reads, and so
nothing is transposed between the two kernels.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Float32

from eaglejax.ops.attention.layout import Places, Pool
from eaglejax.ops.attention.norm_rope import Heads, HeadSettings, NormRope
from eaglejax.ops.attention.tiling import divide
from eaglejax.pallas.attention.mosaic_jobs import BLOCK_ROWS, Ref
from eaglejax.pallas.attention.mosaic_refs import launch, load, store
from eaglejax.quantised import FP8, FP8_MAX

# Some heads in registers, cut into equal runs of columns. RoPE pairs the first two runs.
Runs = list[Float32[Array, "heads pairs"]]

WARPS, LANES = 4, 32
PAIRS = (32, 64, 128)  # of RoPE, in a head


class Inputs(NamedTuple):
    """The kernel's operands: arrays outside it, and references inside."""

    qkv: Ref  # [tokens, heads + 2 * kv_heads, head_size]
    cos: Ref  # [tokens, pairs]
    sin: Ref
    q_weight: Ref | None
    k_weight: Ref | None
    places: Ref  # [2, tokens]; one array, so that XLA computes it in one kernel


def fits(q: Heads, norm_rope: NormRope) -> bool:
    """Whether the kernel takes these shapes, given that the attention kernel does."""
    pairs = norm_rope.cos.shape[-1]
    return pairs in PAIRS and q.shape[-1] % pairs == 0


def norm_rope_write(
    qkv: tuple[Heads, Heads, Heads],
    norm_rope: NormRope,
    pool: Pool,
    places: Places,
    interpret: Any = None,
) -> tuple[Float[Array, "kv_heads rows head_size"], Pool]:
    """Return the queries as rows, and the pool. Rows that pad the last block may hold anything."""
    tokens, heads, head_size = qkv[0].shape
    kv_heads = pool.shape[1]
    # Joined as the matmul made them, so that XLA sums its splits and joins them in one kernel.
    joined = jnp.concatenate([x.reshape(tokens, -1) for x in qkv], -1)
    inputs = Inputs(
        joined.reshape(tokens, -1, head_size),
        norm_rope.cos.reshape(tokens, -1),
        norm_rope.sin.reshape(tokens, -1),
        norm_rope.q_weight,
        norm_rope.k_weight,
        jnp.stack(places),
    )
    rows = pl.cdiv(tokens * heads // kv_heads, BLOCK_ROWS) * BLOCK_ROWS
    (queries,), (pool,) = launch(
        partial(_kernel, settings=norm_rope.settings),
        "norm_rope_kv_write",
        programs=tokens * kv_heads,
        inputs=inputs,
        updated=[pool],
        outputs=(jax.ShapeDtypeStruct((kv_heads, rows, head_size), joined.dtype),),
        interpret=interpret,
    )
    return queries, pool


def _kernel(inputs: Inputs, pools: list[Ref], queries: Ref, *, settings: HeadSettings) -> None:
    (pool,), dtype = pools, queries.dtype
    pages, kv_heads, _, _ = pool.shape
    _, all_heads, head_size = inputs.qkv.shape
    heads, pairs = all_heads - 2 * kv_heads, inputs.cos.shape[-1]
    group = heads // kv_heads
    token, head = divide(lax.axis_index("program"), kv_heads)

    def read(first: Array, count: int) -> Runs:
        own = inputs.qkv.at[token, pl.ds(first, count)]
        runs = (own.at[:, pl.ds(start, pairs)] for start in range(0, head_size, pairs))
        return [load(run, _layout(run.shape)).astype(jnp.float32) for run in runs]

    def norm(x: Runs, weight: Ref | None) -> Runs:
        if weight is None:
            return x
        starts = range(0, head_size, pairs)
        weights = [_by_column(weight.at[pl.ds(start, pairs)], x[0].shape) for start in starts]
        gains = [each + settings.norm_offset for each in weights]
        return _rounded([a * b for a, b in zip(_normalise(x, settings), gains, strict=True)], dtype)

    def rotate(x: Runs) -> Runs:
        first, second, *unpaired = x
        cos, sin = (_by_column(ref.at[token], first.shape) for ref in (inputs.cos, inputs.sin))
        return _rounded([first * cos - second * sin, second * cos + first * sin, *unpaired], dtype)

    # Every load comes before the first store, so that they all overlap.
    page, offset = inputs.places[0, token], inputs.places[1, token]
    q, k, v = read(head * group, group), read(heads + head, 1), read(heads + kv_heads + head, 1)
    q = norm(q, inputs.q_weight)
    q = rotate(q if settings.query_gain is None else [run * settings.query_gain for run in q])
    k = rotate(norm(k, inputs.k_weight))
    if settings.value_norm:
        v = _rounded(_normalise(v, settings), dtype)

    is_finite = [_is_finite(key) & _is_finite(value) for key, value in zip(k, v, strict=True)]
    row = [
        jnp.where(finite, run, otherwise)
        for runs, otherwise in ((k, jnp.nan), (v, 0.0))
        for finite, run in zip(is_finite, runs, strict=True)
    ]
    q = [jnp.where(_is_finite(run), run, jnp.nan) for run in q]
    _write(queries.at[head, pl.ds(token * group, group)], q)
    pl.when((page >= 0) & (page < pages))(
        lambda: _write(pool.at[page, head, pl.ds(offset, 1)], row)
    )


def _layout(shape: tuple[int, ...]) -> Any:
    """Heads go to warps, and two columns to each lane. Spare warps and lanes repeat the work."""
    heads, columns = math.gcd(shape[0], WARPS), min(shape[1], 2 * LANES)

    def spread(axis: int, used: int, available: int) -> tuple:
        spare = [plgpu.Replicated(available // used)] if used < available else []
        return (*spare, axis) if used > 1 else tuple(spare)

    return plgpu.Layout.TILED(
        plgpu.Tiling(((heads, columns), (2,))),
        warp_dims=spread(-3, heads, WARPS),
        lane_dims=spread(-2, columns // 2, LANES),
        vector_dim=-1,
    )


def _by_column(vector: Ref, shape: tuple[int, ...]) -> Float32[Array, "heads pairs"]:
    """Load a vector, once for each head."""
    layout = _layout(shape)
    loaded = load(vector, layout.reduce(0)).astype(jnp.float32)
    return plgpu.layout_cast(lax.broadcast_in_dim(loaded, shape, [1]), layout)


def _normalise(x: Runs, settings: HeadSettings) -> Runs:
    shape = x[0].shape
    squares = sum((run * run for run in x[1:]), x[0] * x[0]).sum(1)
    scale = lax.rsqrt(squares * (1 / (len(x) * shape[1])) + settings.eps)
    spread = plgpu.layout_cast(lax.broadcast_in_dim(scale, shape, [0]), _layout(shape))
    return [run * spread for run in x]


def _rounded(x: Runs, dtype: Any) -> Runs:
    return [run.astype(dtype).astype(jnp.float32) for run in x]


def _is_finite(x: Float32[Array, "heads pairs"]) -> Bool[Array, "heads pairs"]:
    return jnp.abs(x) < jnp.inf


def _write(target: Ref, x: Runs) -> None:
    for index, run in enumerate(x):
        if target.dtype == FP8:  # as `round_for_pool`. NaN fails both comparisons, and so stays
            run = jnp.where(run > FP8_MAX, FP8_MAX, jnp.where(run < -FP8_MAX, -FP8_MAX, run))
        pairs = run.shape[1]
        store(target.at[:, pl.ds(index * pairs, pairs)], run.astype(target.dtype))
