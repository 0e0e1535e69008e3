"""Norms, RoPE and the KV write, and the move of accepted KV: XLA and Mosaic GPU against NumPy."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.ops.attention.layout import AttentionMetadata, Moves
from eaglejax.ops.attention.norm_rope import HeadSettings, NormRope
from eaglejax.ops.attention.writes import move_in_pools, norm_rope_attention
from tests.pallas.cases import MOSAIC_RUNS, oracle

FP8 = "float8_e4m3fn"
BACKENDS = ["xla", *["mosaic"] * MOSAIC_RUNS]
PAGES, PAGE_SIZE, TABLE = 4, 16, np.int32([2, 0])
CACHED, TOKENS = 14, 3  # the tokens cross into the second page, and one of padding follows
EPS = 0.05  # large, so that leaving it out shows
PLAIN = HeadSettings(EPS)
GEMMA = HeadSettings(EPS, norm_offset=1.0, query_gain=0.4, value_norm=True)


@dataclass(frozen=True)
class Layer:
    heads: int = 4
    kv_heads: int = 1
    head_size: int = 64
    pairs: int = 32
    has_norms: bool = True
    settings: HeadSettings = PLAIN
    pool_dtype: str = "bfloat16"

    def arguments(self):
        """Arguments for `norm_rope_attention`: a few tokens of one prompt."""
        rng, size = np.random.default_rng(0), self.head_size
        counts = self.heads, self.kv_heads, self.kv_heads
        qkv = [random(rng, TOKENS + 1, count, size) for count in counts]
        angles = np.float32(rng.uniform(-3, 3, (TOKENS + 1, 1, self.pairs)))
        weights = [random(rng, size) if self.has_norms else None for _ in "qk"]
        norm_rope = NormRope(np.cos(angles), np.sin(angles), *weights, self.settings)
        pool = random(rng, PAGES, self.kv_heads, PAGE_SIZE, 2 * size, dtype=self.pool_dtype)
        slots = CACHED + np.arange(TOKENS + 1, dtype=np.int32)
        places = np.int32([*TABLE[slots[:-1] // PAGE_SIZE], PAGES]), slots % PAGE_SIZE
        own_bit = np.ones((len(slots), 1), np.uint32)
        sizes = np.int32([0, TOKENS]), TABLE[None], np.int32([CACHED + TOKENS])
        return qkv, norm_rope, pool, places, AttentionMetadata(*sizes, 0 * slots, slots, own_bit)


def random(rng, *shape, dtype="bfloat16"):
    return rng.uniform(-1, 1, shape).astype(jnp.dtype(dtype))


def expected(qkv, norm_rope, pool, places, _):
    """The queries and the pool, in float64. RoPE is a complex product."""
    settings, pairs = norm_rope.settings, norm_rope.cos.shape[-1]

    def unit(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + settings.eps)

    def prepared(x, weight):
        if weight is not None:
            x = unit(x) * (np.float64(weight) + settings.norm_offset)
        turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * (
            norm_rope.cos + 1j * norm_rope.sin
        )
        return np.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], -1)

    q, k, v = map(np.float64, qkv)
    q = prepared(q, norm_rope.q_weight) * (settings.query_gain or 1)
    rows = np.concatenate(
        [prepared(k, norm_rope.k_weight), unit(v) if settings.value_norm else v], -1
    )
    pool = np.float64(pool)
    pool[places[0][:TOKENS], :, places[1][:TOKENS]] = rows[:TOKENS]
    return q, pool


def run(arguments, backend):
    qkv, *others = arguments
    out, pool = norm_rope_attention(tuple(qkv), *others, scale=0.3, backend=backend)
    assert (out.dtype, pool.dtype) == (qkv[0].dtype, arguments[2].dtype)
    return np.float64(out), np.float64(pool)


LAYERS = {
    "Qwen3": Layer(heads=8, kv_heads=2, head_size=128, pairs=64),
    "no norms, a group of 3": Layer(heads=3, has_norms=False),
    "Gemma, FP8": Layer(heads=2, settings=GEMMA, pool_dtype=FP8),
    "RoPE on half a head": Layer(heads=1, head_size=128),
    "RoPE too narrow for the kernel": Layer(pairs=8),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LAYERS)
def test_the_kv_is_written_and_attended_to(name, backend):
    arguments = LAYERS[name].arguments()
    (out, pool), (q, wanted) = run(arguments, backend), expected(*arguments)

    is_written = wanted != np.float64(arguments[2])
    np.testing.assert_array_equal(pool[~is_written], wanted[~is_written])
    rounding = float(jnp.finfo(arguments[2].dtype).eps)
    np.testing.assert_allclose(pool, wanted, rtol=rounding, atol=0.015)
    kv = pool[TABLE].swapaxes(1, 2).reshape(-1, pool.shape[1], pool.shape[3])
    attended = [oracle(q[token], kv[: CACHED + token + 1], 0.3) for token in range(TOKENS)]
    np.testing.assert_allclose(out[:TOKENS], attended, atol=0.015)
    np.testing.assert_array_equal(out[TOKENS:], 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_overflow_becomes_nan_and_a_large_value_is_clipped_to_fp8(backend):
    arguments = Layer(heads=2, has_norms=False, pool_dtype=FP8).arguments()
    (q, _, v), _, _, (pages, offsets), _ = arguments
    q[0, 1, 5], v[1, 0, 7], v[2, 0, 9] = -np.inf, -1e4, np.inf
    out, pool = run(arguments, backend)

    rows = pool[pages[:TOKENS], 0, offsets[:TOKENS]]
    assert (rows[1, 64 + 7], rows[2, 64 + 9]) == (-448, 0)
    assert np.argwhere(np.isnan(rows)).tolist() == [[2, 9]]  # the key beside that value
    assert np.isnan(out[:TOKENS]).any(-1).tolist() == [[False, True], [False, False], [True, True]]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "count", "width"), [("bfloat16", 17, 128), (FP8, 1, 128), ("bfloat16", 2, 576)]
)
def test_accepted_rows_move_in_every_pool(backend, dtype, count, width):
    """In the second sequence each move overwrites the row that the one before it read."""
    rng = np.random.default_rng(0)
    pools = [random(rng, PAGES, 2, PAGE_SIZE, width, dtype=dtype) for _ in range(count)]
    old = np.int32([[1, 1, 2, 2, 2, 0, 0], [4, 9, 12, 13, 15, 0, 3]])
    new = np.int32([[PAGES, 1, PAGES, PAGES, 2, 2, 0], [4, 5, 12, 13, 14, 15, 0]])
    moves = Moves(np.int32([0, 2, 2, 7]), tuple(old), tuple(new), most=3)
    moved = jax.jit(partial(move_in_pools, backend=backend))(pools, moves)

    wanted, kept = np.float32(pools), new[0] < PAGES
    wanted[:, new[0, kept], :, new[1, kept]] = wanted[:, old[0, kept], :, old[1, kept]]
    np.testing.assert_array_equal(np.float32(moved), wanted)


def test_a_pass_that_only_writes_kv_does_not_compute_its_queries():
    (q, k, v), *others = Layer().arguments()

    def compiled(result):
        def attend(q):
            return norm_rope_attention((jnp.tanh(q), k, v), *others, scale=0.3)[result]

        return jax.jit(attend).lower(q).compile().as_text()

    assert " tanh(" in compiled(0)
    assert " tanh(" not in compiled(1)
