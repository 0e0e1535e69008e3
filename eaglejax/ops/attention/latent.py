"""Latent attention over a paged pool, in whichever of its two forms costs each sequence less.

The *absorbed* form (see `models/mla.py`) reads the pool's rows as they are, but they are wide. The
*expanded* form first makes each head's own keys and values, which are narrow, and so pays once for
every token of the context. It wins when a step holds a few hundred tokens of one prompt.

To bound the temporaries, a *piece* of the prompt attends to one *chunk* of its context at a time,
and the chunks' softmaxes are merged. Only the GPU kernels return the totals that this needs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32

from eaglejax.ops.attention import backends, paged_attention
from eaglejax.ops.attention.layout import WORD_BITS, AttentionMetadata, Pool, widened
from eaglejax.ops.attention.norm_rope import infinity_to_nan
from eaglejax.ops.attention.selftest import AttentionShape, selftest_cases
from eaglejax.ops.attention.tiling import MASKED, Index
from eaglejax.ops.dispatch import platform_primitive, warn_once
from eaglejax.ops.matmul.per_head import HeadRows, Matrix, per_head_matmul, rows_by_head
from eaglejax.ops.selftest import kernel_failure

Values = Float[Array, "*tokens heads value_size"]

# A step of up to so many tokens may be all trees, and is spared the kernels that make the choice.
MOST_ABSORBED_TOKENS = 1024
TITLE = "the expanded form of latent attention"
EXPANDING_KERNELS = "mosaic", "gpu"
FLOPS_PER_BYTE = 200  # of an H100: about 600 TFLOP/s in attention, over 3 TB/s


class Blocks(NamedTuple):
    """How the expanded form divides its work."""

    piece: int = 2048  # queries
    chunk: int = 2048  # slots
    page_size: int = 256  # of the pool that holds one chunk, expanded


BLOCKS = Blocks()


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


def latent_attention(
    queries: LatentQueries, pool: Pool, metadata: AttentionMetadata, backend: str = "auto"
) -> Values:
    """Attend to a pool that already holds this step's rows, and return each head's values."""
    if len(queries.rotated) <= MOST_ABSORBED_TOKENS:
        return _absorbed(queries, pool, metadata, backend)
    arrays, tree = jax.tree.flatten((queries, pool, metadata))
    return _primitive.bind(*arrays, tree=tree, backend=backend)


def _absorbed(
    queries: LatentQueries, pool: Pool, metadata: AttentionMetadata, backend: str
) -> Values:
    width = pool.shape[-1]
    options = {"scale": width**-0.5, "backend": backend, "value_size": queries.rank}
    return queries.values(paged_attention(queries.absorbed(width), pool, metadata, **options))


def _lower(platform: str, *arrays: Array, tree: Any, backend: str) -> Values:
    queries, pool, metadata = tree.unflatten(arrays)
    if not (attend := _expanding_kernel(platform, backend, queries, pool, metadata)):
        return _absorbed(queries, pool, metadata, backend)
    chosen = pays_to_expand(queries, jnp.diff(metadata.query_starts), metadata.kv_lengths)
    others = replace(metadata, kv_lengths=jnp.where(chosen, 0, metadata.kv_lengths))
    values = _absorbed(queries, pool, others, backend)
    return _expanded(attend, BLOCKS, queries, pool, metadata, chosen, values)


def pays_to_expand(
    queries: LatentQueries, counts: Array, lengths: Array
) -> Bool[Array, "sequences"]:
    """Compare the forms for sequences whose last `counts` tokens are queries, in a head's FLOPs."""
    rank, rotated = queries.rank, queries.rotated.shape[-1]
    unrotated, value = queries.key_rows.count, queries.value_rows.count
    row = unrotated + rotated + value
    absorbed = 2 * (2 * (rank + rotated) + rank)  # Hopper's kernel computes the scores twice
    # An expanded row is written, copied into pages and read. A query's float32 result is written
    # and read, and so is its running sum; the query itself is read about as often.
    chunk_bytes = BLOCKS.chunk * 3 * 2 * row + BLOCKS.piece * 20 * value
    each_chunk = BLOCKS.chunk * 2 * rank * (unrotated + value) + FLOPS_PER_BYTE * chunk_bytes
    chunks = -(-counts // BLOCKS.piece) * -(-lengths // BLOCKS.chunk)
    pairs = counts * (lengths - counts / 2)
    return pairs * float(absorbed - 2 * row) > chunks * float(each_chunk)


def _expanded(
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
    size, starts = min(blocks.piece, tokens), metadata.query_starts
    pieces = jnp.where(chosen, -(-jnp.diff(starts) // size), 0)
    piece_ends = jnp.cumsum(pieces)
    attend = partial(attend, scale=queries.scale, value_size=value_size, with_totals=True)

    def attend_piece(piece: Index, values: Values) -> Values:
        sequence = (piece >= piece_ends).sum()
        first = starts[sequence] + (piece - piece_ends[sequence] + pieces[sequence]) * size
        end, start = (
            jnp.minimum(first + size, starts[sequence + 1]),
            jnp.minimum(first, tokens - size),
        )
        own = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        is_own = (start + jnp.arange(size) >= first) & (start + jnp.arange(size) < end)
        masks = [own(x) for x in (metadata.first_visible, metadata.tree_start, metadata.ancestors)]
        tree_end = jnp.where(is_own, masks[1], 0).max() + WORD_BITS * masks[2].shape[1]
        length = jnp.minimum(metadata.kv_lengths[sequence], tree_end)
        table = metadata.page_table[sequence]
        seen = AttentionMetadata(jnp.stack([first, end]) - start, table[None], length[None], *masks)
        q = replace(queries, unrotated=own(queries.unrotated), rotated=own(queries.rotated))
        result = _over_chunks(partial(attend, q.expanded()), blocks, q, pool, seen)
        result = jnp.where(is_own[:, None, None], result.astype(values.dtype), own(values))
        return lax.dynamic_update_slice_in_dim(values, result, start, axis=0)

    return lax.fori_loop(0, piece_ends[-1], attend_piece, values)


def _over_chunks(
    attend: Callable[..., Any],
    blocks: Blocks,
    queries: LatentQueries,
    pool: Pool,
    seen: AttentionMetadata,
) -> Float32[Array, "piece heads value_size"]:
    """Attend over one sequence's context, expanding a chunk at a time."""
    (tokens, heads, _), dtype = queries.unrotated.shape, queries.unrotated.dtype
    key_rows, value_rows = (
        rows_by_head(rows, queries.weight, heads).astype(dtype)
        for rows in (queries.key_rows, queries.value_rows)
    )
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    expand = partial(jnp.einsum, "psc,hrc->phsr", precision=precision)

    def add_chunk(chunk: Index, running: tuple[Array, Array]) -> tuple[Array, Array]:
        first_slot = chunk * blocks.chunk
        slots = first_slot + jnp.arange(blocks.chunk).reshape(-1, blocks.page_size)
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
    return lax.fori_loop(0, -(-seen.kv_lengths[0] // blocks.chunk), add_chunk, running)[0]


def _within(seen: AttentionMetadata, first_slot: Index, blocks: Blocks) -> AttentionMetadata:
    """What one sequence's queries see of the chunk at `first_slot`, in a pool of that chunk alone.

    A tree that starts in an earlier chunk gets a negative `tree_start`.
    """

    def shifted(slots: Array, least: int = 0) -> Array:
        return jnp.clip(slots - first_slot, least, blocks.chunk)

    return replace(
        seen,
        page_table=jnp.arange(blocks.chunk // blocks.page_size)[None],
        kv_lengths=shifted(seen.kv_lengths),
        first_visible=shifted(seen.first_visible),
        tree_start=shifted(seen.tree_start, -WORD_BITS * seen.ancestors.shape[1]),
    )


def _expanding_kernel(
    platform: str, backend: str, queries: LatentQueries, pool: Pool, metadata: AttentionMetadata
) -> Callable[..., Any] | None:
    """Return the kernel for the expanded form: that of the absorbed form, if it can do both."""
    (tokens, heads, unrotated), dtype = queries.unrotated.shape, queries.unrotated.dtype
    sizes = unrotated, queries.rotated.shape[-1], queries.value_rows.count, queries.rank

    def shaped(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    q = shaped(tokens, heads, pool.shape[-1])
    compiled = backends.kernel_on(platform, backend, q, pool, metadata, queries.rank)
    kernel = compiled or backend
    # In float16 an expanded value could overflow, and spoil queries that do not see it.
    if kernel not in EXPANDING_KERNELS or dtype == jnp.float16:
        return None
    q, pool = (
        shaped(tokens, heads, sum(sizes[:2])),
        shaped(1, heads, BLOCKS.page_size, sum(sizes[:3])),
    )
    if backends.unsupported_reason(kernel, platform, q, pool, metadata, sizes[2]):
        return None
    if not compiled:
        return partial(backends.kernel_attend(kernel), interpret=True)
    case = ExpandedCase(kernel, *sizes, dtype.name)
    if failure := kernel_failure(TITLE, _kernel_of(case), case, platform):
        warn_once(f"long prompts use the absorbed form: {failure}")
    return None if failure else backends.kernel_attend(kernel)


@cache  # results are remembered by function
def _kernel_of(case: "ExpandedCase") -> Callable[..., Array]:
    return case.expanded


class ExpandedCase(NamedTuple):
    """The self-test: attention's mixed batch, in blocks that cut its prompt and its tree."""

    kernel: str
    unrotated: int
    rotated: int
    value_size: int
    rank: int
    dtype: str

    def arguments(self) -> tuple:
        heads, rng = 2, np.random.default_rng(0)
        shape = AttentionShape(heads, 1, self.rank + self.rotated, self.dtype, 16, 24, self.rank)
        q, pool, metadata = next(selftest_cases(shape))
        weight = rng.normal(
            0, self.rank**-0.5, (heads * (self.unrotated + self.value_size), self.rank)
        )
        q = q[..., : self.unrotated + self.rotated]
        return q, weight.astype(q.dtype), pool, metadata

    def expanded(self, q: Array, weight: Array, pool: Pool, metadata: AttentionMetadata) -> Values:
        attend, blocks = backends.kernel_attend(self.kernel), Blocks(128, 320, 64)
        zeros = jnp.zeros((*q.shape[:2], self.value_size), q.dtype)
        queries, everyone = self._queries(q, weight), metadata.kv_lengths > 0
        return _expanded(attend, blocks, queries, pool, metadata, everyone, zeros)

    def reference(self, q: Array, weight: Array, pool: Pool, metadata: AttentionMetadata) -> Values:
        q, weight, pool = (x.astype(jnp.float32) for x in (q, weight, pool))
        return _absorbed(self._queries(q, weight), pool, metadata, "xla")

    def _queries(self, q: Array, weight: Array) -> LatentQueries:
        unrotated, rotated = jnp.split(q, [self.unrotated], axis=-1)
        rows = HeadRows(0, self.unrotated, False), HeadRows(self.unrotated, self.value_size, True)
        # Half as sharp as attention's own test, since the keys too are rounded here.
        scale = q.shape[-1] ** -0.5 / 2
        return LatentQueries(unrotated, rotated.astype(jnp.float32), weight, *rows, scale)


def _result(*arrays: Any, tree: Any, backend: str) -> Any:
    queries = tree.unflatten(arrays)[0]
    return queries.unrotated.update(shape=(*queries.unrotated.shape[:2], queries.value_rows.count))


_primitive = platform_primitive(
    "latent_attention",
    _result,
    {platform: partial(_lower, platform) for platform in ("cpu", *backends.PLATFORM_KERNELS)},
)
