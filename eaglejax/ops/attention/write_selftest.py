"""The self-tests of the kernels that write to KV pools, against XLA on the user's device.

Each compares whole pools, so a stray write shows as well as a wrong one.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from eaglejax.ops.attention import backends
from eaglejax.ops.attention.layout import Moves, Places, Pool, move_rows, write_rows
from eaglejax.ops.attention.norm_rope import Heads, HeadSettings, NormRope
from eaglejax.ops.attention.tiling import tokens_to_rows
from eaglejax.ops.dispatch import warn_once
from eaglejax.ops.selftest import case_failure

PAGES, TOKENS = 5, 19
NAN_MARK = 3.0  # stands for NaN, which equals nothing


def passes(case: "WriteCase | MoveCase", platform: str) -> bool:
    """Whether the case's kernel can be trusted on this platform's device. If not, warn."""
    if platform == "cpu":  # it is interpreted
        return True
    if failure := case_failure(case.title, case, platform):
        warn_once(f"{case.work} in plain XLA: {failure}")
    return not failure


@dataclass(frozen=True)
class WriteCase:
    """A few tokens at one layer's sizes, with padding, and an overflow in each of q, k and v."""

    heads: int
    pairs: int
    weight_dtypes: tuple[str | None, ...]  # of the two norms
    settings: HeadSettings
    page_shape: tuple[int, ...]
    dtype: str
    pool_dtype: str

    title: ClassVar = "the kernel for norms, RoPE and the KV write"
    work: ClassVar = "norms, RoPE and the KV write run"

    @classmethod
    def of(cls, q: Heads, norm_rope: NormRope, pool: Pool) -> "WriteCase":
        weights = norm_rope.q_weight, norm_rope.k_weight
        dtypes = tuple(None if weight is None else weight.dtype.name for weight in weights)
        sizes = q.shape[1], norm_rope.cos.shape[-1], dtypes, norm_rope.settings, pool.shape[1:]
        return cls(*sizes, q.dtype.name, pool.dtype.name)

    def arguments(self) -> tuple:
        rng = np.random.default_rng(0)
        kv_heads, page_size, width = self.page_shape
        counts = self.heads, kv_heads, kv_heads
        q, k, v = (_random(rng, (TOKENS, count, width // 2), self.dtype) for count in counts)
        q[1, 0, 2], k[2, -1, 3], v[3, 0, -1] = np.inf, -np.inf, np.nan
        angles: Any = rng.uniform(-np.pi, np.pi, (TOKENS, 1, self.pairs)).astype(np.float32)
        gains = rng.uniform(0.2, 0.6, (2, width // 2)) - self.settings.norm_offset
        q_weight, k_weight = (
            None if dtype is None else gain.astype(jnp.dtype(dtype))
            for gain, dtype in zip(gains, self.weight_dtypes, strict=True)
        )
        pages, offsets = np.divmod(rng.permutation(PAGES * page_size)[:TOKENS], page_size)
        pages[-2:] = PAGES
        norm_rope = NormRope(np.cos(angles), np.sin(angles), q_weight, k_weight, self.settings)
        pool = _random(rng, (PAGES, *self.page_shape), self.pool_dtype)
        return q, k, v, norm_rope, pool, (pages.astype(np.int32), offsets.astype(np.int32))

    def kernel(self, q: Heads, k: Heads, v: Heads, *others: Any) -> Array:
        rows, pool = backends.import_kernel("mosaic_write").norm_rope_write((q, k, v), *others)
        return self._flat(rows[:, : TOKENS * self.heads // len(rows)], pool)

    def reference(
        self, q: Heads, k: Heads, v: Heads, norm_rope: NormRope, pool: Pool, places: Places
    ) -> Array:
        rows = tokens_to_rows(norm_rope.queries(q), pool.shape[1], block_rows=1)
        return self._flat(rows, write_rows(pool, *places, *norm_rope.keys_and_values(k, v)))

    def _flat(self, rows: Array, pool: Pool) -> Float32[Array, "elements"]:
        """Join the results, scaled so that one rounding of either is within the tolerance."""
        coarseness = float(jnp.finfo(pool.dtype).eps) / float(jnp.finfo(rows.dtype).eps)
        scales = max(self.settings.query_gain or 1, 1), max(coarseness / 3, 1)
        wide = (x.astype(jnp.float32).ravel() for x in (rows, pool))
        joined = jnp.concatenate([x / scale for x, scale in zip(wide, scales, strict=True)])
        return jnp.where(jnp.isnan(joined), NAN_MARK, joined)


@dataclass(frozen=True)
class MoveCase:
    """Three sequences. In the last, each move overwrites the row that the one before it read."""

    pools: int
    page_shape: tuple[int, ...]
    dtype: str

    title: ClassVar = "the kernel that moves accepted KV"
    work: ClassVar = "accepted KV is moved"

    @classmethod
    def of(cls, pools: list[Pool]) -> "MoveCase":
        return cls(len(pools), pools[0].shape[1:], pools[0].dtype.name)

    def arguments(self) -> tuple:
        rng, page_size = np.random.default_rng(0), self.page_shape[1]
        old, new = np.array([[0, 3, 5, 6, 7, 8, 9], [0, 1, 5, 5, 6, 7, 8]], np.int32)
        table = rng.permutation(10 // page_size + 2).astype(np.int32)
        new_pages = np.where(old == new, np.int32(len(table)), table[new // page_size])
        starts: Any = np.array([0, 2, 2, 7], np.int32)
        sources: Any = table[old // page_size], old % page_size
        targets: Any = new_pages, new % page_size
        pools = [
            _random(rng, (len(table), *self.page_shape), self.dtype) for _ in range(self.pools)
        ]
        exact = np.ones((), np.float32)  # the first argument's dtype sets the tolerance
        return exact, pools, Moves(starts, sources, targets, most=4)

    def kernel(self, _: Array, pools: list[Pool], moves: Moves) -> Array:
        moved = backends.import_kernel("mosaic_move").move_rows(pools, moves)
        return jnp.stack(moved).astype(jnp.float32)

    def reference(self, _: Array, pools: list[Pool], moves: Moves) -> Array:
        moved = [move_rows(pool, *moves.old, *moves.new) for pool in pools]
        return jnp.stack(moved).astype(jnp.float32)


def _random(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> Any:
    return rng.uniform(-1, 1, shape).astype(jnp.dtype(dtype))
