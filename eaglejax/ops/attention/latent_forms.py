"""Latent attention over a paged pool, in each of its two forms. `latent.py` chooses between them.

The *absorbed* form (see `models/mla.py`) reads the pool's rows as they are, but they are wide. The
*expanded* form first makes each head's own keys and values, which are narrow. To bound its
temporaries, a block of a sequence's queries attends to one block of its KV at a time, and the
softmaxes are merged, as in FlashAttention.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32

from eaglejax.ops.attention import paged_attention
from eaglejax.ops.attention.layout import WORD_BITS, AttentionMetadata, Pool, widened
from eaglejax.ops.attention.norm_rope import infinity_to_nan
from eaglejax.ops.attention.tiling import MASKED, Index
from eaglejax.ops.matmul.per_head import HeadRows, Matrix, per_head_matmul, rows_by_head

Values = Float[Array, "*tokens heads value_size"]


class Blocks(NamedTuple):
    """The expanded form's block sizes, in tokens."""

    queries: int = 2048
    kv: int = 2048
    page_size: int = 256  # of the pool that holds one KV block, expanded


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LatentQueries:
    """A layer's queries, and `kv_b_proj`, which relates them to the cached rows."""

    unrotated: Float[Array, "*tokens heads unrotated"]
    rotated: Float32[Array, "*tokens heads rotated"]
    weight: Matrix
    key_rows: HeadRows = field(metadata={"static": True})
    value_rows: HeadRows = field(metadata={"static": True})
    scale: float = field(metadata={"static": True})

    @property
    def rank(self) -> int:
        return self.weight.shape[-1]

    def absorbed(self, width: int) -> Float[Array, "*tokens heads width"]:
        """Apply Wk: return queries that score a cached row as these would score its key."""
        parts = self._by_head(self.key_rows, self.unrotated), self.rotated
        # Every `attend` scales by the key's width ** -0.5, so the queries make up the difference.
        q = self._rounded(jnp.concatenate(parts, axis=-1) * (self.scale * width**0.5))
        return padded(q, width)

    def values(self, latents: Float[Array, "*tokens heads rank"]) -> Values:
        """Apply Wv to the result of the absorbed form."""
        return self._by_head(self.value_rows, latents).astype(latents.dtype)

    def expanded(self) -> Float[Array, "*tokens heads head_size"]:
        return self._rounded(jnp.concatenate([self.unrotated, self.rotated], axis=-1))

    def _by_head(self, rows: HeadRows, x: Array) -> Array:
        sums = per_head_matmul(rows, x.reshape(-1, *x.shape[-2:]), self.weight)
        return sums.reshape(*x.shape[:-1], -1)

    def _rounded(self, q: Array) -> Array:
        return infinity_to_nan(q.astype(self.unrotated.dtype))


def padded(x: Float[Array, "*rows _columns"], width: int) -> Float[Array, "*rows width"]:
    """Add columns of zeros, which change neither a score nor a result."""
    missing = width - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def attend_absorbed(
    queries: LatentQueries, pool: Pool, metadata: AttentionMetadata, backend: str
) -> Values:
    width = pool.shape[-1]
    options = {"scale": width**-0.5, "backend": backend, "value_size": queries.rank}
    return queries.values(paged_attention(queries.absorbed(width), pool, metadata, **options))


def attend_expanded(
    attend: Callable[..., Any],
    blocks: Blocks,
    queries: LatentQueries,
    pool: Pool,
    metadata: AttentionMetadata,
    chosen: Bool[Array, "sequences"],
    values: Values,
) -> Values:
    """Overwrite the `chosen` sequences' values with those of the expanded form."""
    tokens, _, value_size = values.shape
    size, starts = min(blocks.queries, tokens), metadata.query_starts
    block_counts = jnp.where(chosen, -(-jnp.diff(starts) // size), 0)
    block_ends = jnp.cumsum(block_counts)
    attend = partial(attend, scale=queries.scale, value_size=value_size, with_totals=True)

    def attend_query_block(block: Index, values: Values) -> Values:
        sequence = (block >= block_ends).sum()
        first = starts[sequence] + (block - block_ends[sequence] + block_counts[sequence]) * size
        end = jnp.minimum(first + size, starts[sequence + 1])
        start = jnp.minimum(first, tokens - size)  # of a slice that holds the block
        own = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        is_own = (start + jnp.arange(size) >= first) & (start + jnp.arange(size) < end)
        masks = [own(x) for x in (metadata.first_visible, metadata.tree_start, metadata.ancestors)]
        tree_end = jnp.where(is_own, masks[1], 0).max() + WORD_BITS * masks[2].shape[1]
        length = jnp.minimum(metadata.kv_lengths[sequence], tree_end)
        table = metadata.page_table[sequence]
        seen = AttentionMetadata(jnp.stack([first, end]) - start, table[None], length[None], *masks)
        q = replace(queries, unrotated=own(queries.unrotated), rotated=own(queries.rotated))
        result = _over_kv_blocks(partial(attend, q.expanded()), blocks, q, pool, seen)
        result = jnp.where(is_own[:, None, None], result.astype(values.dtype), own(values))
        return lax.dynamic_update_slice_in_dim(values, result, start, axis=0)

    return lax.fori_loop(0, block_ends[-1], attend_query_block, values)


def _over_kv_blocks(
    attend: Callable[..., Any],
    blocks: Blocks,
    queries: LatentQueries,
    pool: Pool,
    seen: AttentionMetadata,
) -> Float32[Array, "queries heads value_size"]:
    """Attend over one sequence's context, expanding one KV block at a time."""
    (tokens, heads, _), dtype = queries.unrotated.shape, queries.unrotated.dtype
    key_rows, value_rows = (
        rows_by_head(rows, queries.weight, heads).astype(dtype)
        for rows in (queries.key_rows, queries.value_rows)
    )
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    expand = partial(jnp.einsum, "psc,hrc->phsr", precision=precision)

    def add_kv_block(block: Index, running: tuple[Array, Array]) -> tuple[Array, Array]:
        first_slot = block * blocks.kv
        slots = first_slot + jnp.arange(blocks.kv).reshape(-1, blocks.page_size)
        entries, offsets = jnp.divmod(slots, pool.shape[2])
        pages = seen.page_table[0].take(entries, mode="clip")
        rows = widened(pool.at[pages, 0, offsets].get(mode="clip"), dtype)
        latents = rows[..., : queries.rank]
        rotated = rows[:, None, :, queries.rank :][..., : queries.rotated.shape[-1]]
        parts = expand(latents, key_rows), rotated.repeat(heads, 1), expand(latents, value_rows)
        result, log_total = attend(jnp.concatenate(parts, -1), _within(seen, first_slot, blocks))
        so_far, log_so_far = running
        share = jax.nn.sigmoid(log_total - log_so_far)[..., None]
        return so_far + share * (result - so_far), jnp.logaddexp(log_so_far, log_total)

    nothing = jnp.zeros((tokens, heads, queries.value_rows.count), jnp.float32)
    running = nothing, jnp.full((tokens, heads), MASKED, jnp.float32)
    return lax.fori_loop(0, -(-seen.kv_lengths[0] // blocks.kv), add_kv_block, running)[0]


def _within(seen: AttentionMetadata, first_slot: Index, blocks: Blocks) -> AttentionMetadata:
    """Return the metadata for a pool that holds only the KV block at `first_slot`.

    A tree that starts in an earlier block gets a negative `tree_start`.
    """

    def shifted(slots: Array, least: int = 0) -> Array:
        return jnp.clip(slots - first_slot, least, blocks.kv)

    return replace(
        seen,
        page_table=jnp.arange(blocks.kv // blocks.page_size)[None],
        kv_lengths=shifted(seen.kv_lengths),
        first_visible=shifted(seen.first_visible),
        tree_start=shifted(seen.tree_start, -WORD_BITS * seen.ancestors.shape[1]),
    )
