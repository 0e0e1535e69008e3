"""Ragged batches for the attention tests, and the NumPy oracle that answers them."""

from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np

from eaglejax.ops.attention import backends
from eaglejax.ops.attention.layout import AttentionMetadata, pack_bits
from eaglejax.ops.attention.norm_rope import HeadSettings, NormRope

GARBAGE_PAGES = (-7, 2**30)

# Without a plugin there is no GPU, and collecting the tests need not start a back end.
ON_GPU = find_spec("jax_plugins") is not None and jax.default_backend() == "gpu"
MOSAIC_RUNS = backends._mosaic_unsupported_reason("cuda" if ON_GPU else "cpu") is None


@dataclass(frozen=True)
class Run:
    """One sequence's queries: `count` prompt tokens or tree nodes, after `cached` slots."""

    cached: int
    count: int
    is_tree: bool = False
    drafted: int = 0  # nodes of the tree that an earlier pass wrote
    is_block: bool = False  # every node sees all the others, later ones too


def prompt(count, cached=0):
    return Run(cached, count)


def decode(cached):
    return Run(cached, 1)


def tree(count, cached, drafted=0):
    return Run(cached, count, is_tree=True, drafted=drafted)


def block(count, cached):
    return Run(cached, count, is_tree=True, is_block=True)


IDLE = Run(0, 0)


@dataclass(frozen=True)
class Case:
    runs: tuple[Run, ...]
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    page_size: int = 16
    dtype: str = "float32"
    window: int | None = None
    first_slot: int = 0
    padding: int = 3
    value_size: int | None = None  # None: that of the keys
    values_in_keys: bool = False
    pool_dtype: str | None = None  # None: `dtype`

    @property
    def scale(self):
        return self.head_size**-0.5

    def build(self):
        """Arguments for `paged_attention`, and its answer. Whatever no query sees is poisoned."""
        rng, pool_dtype = np.random.default_rng(0), jnp.dtype(self.pool_dtype or self.dtype)
        nodes = max(run.drafted + run.count if run.is_tree else 1 for run in self.runs)
        queries = [list(self._queries(run, nodes, rng)) for run in self.runs]
        lengths = [run.cached + run.drafted + run.count for run in self.runs]
        width = max(lengths) // self.page_size + 3
        table = rng.choice(GARBAGE_PAGES, (len(self.runs), width))
        value_size = self.value_size or self.head_size
        row_size = self.head_size + (0 if self.values_in_keys else value_size)
        pool = np.full((table.size, self.kv_heads, self.page_size, row_size), np.nan)
        page_ids = rng.permutation(table.size).reshape(table.shape)
        starts = np.cumsum([0, *map(len, queries)])
        q = self._random(rng, starts[-1] + self.padding, self.heads, self.head_size)

        expected = np.zeros((*q.shape[:2], value_size))
        for b, length in enumerate(lengths):
            kv = self._random(rng, length, self.kv_heads, row_size)
            kv = kv.astype(pool_dtype).astype(np.float64)
            apart = np.concatenate([kv, kv[..., :value_size]], -1) if self.values_in_keys else kv
            for token, query in enumerate(queries[b], starts[b]):
                slots = seen_slots(*query)
                pages, offsets = np.divmod(slots, self.page_size)
                table[b, pages] = page_ids[b, pages]
                pool[table[b, pages], :, offsets] = kv[slots]
                expected[token] = oracle(q[token], apart[slots], self.scale)
        q[starts[-1] :] = np.nan

        padding = [(0, 5, np.ones(nodes, bool))] * self.padding
        first, tree_start, ancestors = zip(*chain(*queries), *padding, strict=True)
        integers = (jnp.asarray(x, jnp.int32) for x in (starts, table, lengths, first, tree_start))
        seen = AttentionMetadata(*integers, pack_bits(np.array(ancestors)))
        return (jnp.asarray(q, self.dtype), jnp.asarray(pool, pool_dtype), seen), expected

    def _queries(self, run, nodes, rng):
        """Each query's first visible slot, tree start and ancestors."""
        ancestors = np.eye(nodes, dtype=bool)
        for node in range(run.drafted + run.count):
            if run.is_tree and node:
                ancestors[node] |= ancestors[rng.integers(node)]
            if run.is_block:
                ancestors[node, : run.count] = True
            start, own = (run.cached, node) if run.is_tree else (run.cached + node, 0)
            position = start + ancestors[own].sum() - 1
            oldest = position - self.window + 1 if self.window else 0
            if node >= run.drafted:
                yield min(max(oldest, self.first_slot), start), start, ancestors[own]

    def _random(self, rng, *shape):
        return rng.standard_normal(shape).astype(jnp.dtype(self.dtype)).astype(np.float64)


def seen_slots(first_visible, tree_start, ancestors):
    return np.r_[first_visible:tree_start, tree_start + np.flatnonzero(ancestors)]


def oracle(q, kv, scale):
    """One token's attention over the rows that it sees, in float64."""
    keys, values = np.split(kv.repeat(len(q) // kv.shape[1], axis=1), [q.shape[1]], axis=-1)
    scores = np.einsum("hd,shd->hs", q, keys) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hs,shd->hd", weights / weights.sum(-1, keepdims=True), values)


LATENT = {"kv_heads": 1, "head_size": 576, "value_size": 512}


def abstract_arguments(
    tokens=64,
    heads=32,
    kv_heads=8,
    head_size=128,
    dtype="bfloat16",
    page_size=16,
    max_pages=8192,
    words=2,
    pool_dtype=None,
    value_size=None,
):
    """Shapes for `paged_attention`; by default, Llama-3.1-8B checking a tree in a full engine.

    With a `value_size`, the values are the start of the keys.
    """
    row_size = head_size if value_size else 2 * head_size
    sequences, pages = 256, 2**17 // page_size
    shapes = (sequences + 1,), (sequences, max_pages), (sequences,), (tokens,), (tokens,)
    integers = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes)
    return (
        jax.ShapeDtypeStruct((tokens, heads, head_size), dtype),
        jax.ShapeDtypeStruct((pages, kv_heads, page_size, row_size), pool_dtype or dtype),
        AttentionMetadata(*integers, jax.ShapeDtypeStruct((tokens, words), jnp.uint32)),
    )


def abstract_layer(pairs=None, has_norms=True, settings=None, **shapes):
    """Shapes for `norm_rope_attention`, but with the pool first."""
    q, pool, metadata = abstract_arguments(**shapes)
    tokens, _, size = q.shape
    kv = jax.ShapeDtypeStruct((tokens, pool.shape[1], size), q.dtype)
    angles = jax.ShapeDtypeStruct((tokens, 1, pairs or size // 2), "float32")
    weight = jax.ShapeDtypeStruct((size,), q.dtype) if has_norms else None
    norm_rope = NormRope(angles, angles, weight, weight, HeadSettings(1e-6, **settings or {}))
    return pool, (q, kv, kv), norm_rope, (metadata.tree_start,) * 2, metadata


def assert_close(out, expected):
    tolerance = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 1e-5}[out.dtype.name]
    np.testing.assert_allclose(np.asarray(out, np.float64), expected, atol=tolerance, rtol=0)
