"""Latent attention's two forms and the choice between them, against NumPy's expanded form."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.ops import selftest
from eaglejax.ops.attention import backends, latent
from eaglejax.ops.attention.latent import ExpandedCase, latent_attention
from eaglejax.ops.attention.latent_forms import Blocks, LatentQueries
from eaglejax.ops.matmul.per_head import HeadRows
from tests.pallas.cases import (
    IDLE,
    MOSAIC_RUNS,
    ON_GPU,
    Case,
    assert_close,
    decode,
    oracle,
    prompt,
    seen_slots,
    tree,
)

HEADS, ROTATED, SCALE = 2, 64, 0.05
# The prompt takes two query blocks and three KV blocks, and the tree lies across a block's edge.
RUNS = decode(9), prompt(70, cached=100), IDLE, prompt(5), tree(12, 58)
CHOSEN = np.array([False, True, False, False, True])


def queries_of(q, weight, unrotated, value_size):
    rows = HeadRows(0, unrotated, False), HeadRows(unrotated, value_size, True)
    return LatentQueries(q[..., :unrotated], q[..., unrotated:], weight, *rows, SCALE)


def expected(q, weight, pool, seen, unrotated):
    (_, _, page_size, width), out = pool.shape, []
    q, pool = np.float64(q), np.float64(pool)
    by_head = np.float64(weight).reshape(HEADS, -1, width - ROTATED)
    for token, owner in enumerate(np.repeat(range(len(RUNS)), np.diff(seen.query_starts))):
        bits = np.unpackbits(seen.ancestors[token].view(np.uint8), bitorder="little")
        slots = seen_slots(seen.first_visible[token], seen.tree_start[token], bits)
        rows = pool[seen.page_table[owner, slots // page_size], :, slots % page_size]
        own = np.einsum("sc,hrc->shr", rows[:, 0, :-ROTATED], by_head)
        parts = own[..., :unrotated], rows[..., -ROTATED:].repeat(HEADS, 1), own[..., unrotated:]
        out.append(oracle(q[token], np.concatenate(parts, -1), SCALE))
    return np.array(out)


@pytest.mark.parametrize(
    ("backend", "rank", "unrotated", "value_size", "dtype", "pool_dtype"),
    [
        ("gpu", 32, 32, 64, "float32", None),
        *[("mosaic", 256, 128, 128, "bfloat16", "float8_e4m3fn")] * MOSAIC_RUNS,
    ],
)
def test_each_sequence_gets_its_own_form(
    monkeypatch, backend, rank, unrotated, value_size, dtype, pool_dtype
):
    monkeypatch.setattr(latent, "MOST_ABSORBED_TOKENS", 0)
    monkeypatch.setattr(latent, "BLOCKS", Blocks(queries=64, kv=64, page_size=32))
    monkeypatch.setattr(latent, "pays_to_expand", lambda *_: CHOSEN)
    case = Case(RUNS, HEADS, 1, rank + ROTATED, value_size=rank, values_in_keys=True)
    (q, pool, seen), _ = replace(case, dtype=dtype, pool_dtype=pool_dtype).build()
    q, seen = q[..., : unrotated + ROTATED], jax.tree.map(np.asarray, seen)
    shape = HEADS * (unrotated + value_size), rank
    weight = jnp.asarray(np.random.default_rng(1).normal(0, 0.7 * rank**-0.5, shape), dtype)

    attend = jax.jit(partial(latent_attention, backend=backend))
    out = attend(queries_of(q, weight, unrotated, value_size), pool, seen)
    live = seen.query_starts[-1]
    assert_close(out[:live], expected(q, weight, pool, seen, unrotated))
    np.testing.assert_array_equal(out[live:], 0)


@pytest.mark.parametrize(
    ("unrotated", "value_size", "break_even"),
    [(128, 128, 431), (192, 256, 910)],
    ids=["DeepSeek-V3", "GLM-4.7-Flash"],
)
def test_only_long_runs_of_queries_are_expanded(unrotated, value_size, break_even):
    queries = queries_of(np.zeros(unrotated + ROTATED), np.zeros(512), unrotated, value_size)
    counts = np.int32([0, 1, 64, 0.9 * break_even, 1.1 * break_even, 8192])
    chosen = latent.pays_to_expand(queries, counts, np.full(6, 2**17, np.int32))
    assert chosen.tolist() == [False] * 4 + [True] * 2


@pytest.mark.skipif(ON_GPU, reason="the real kernels are tried there")
def test_the_self_test_passes_a_right_kernel_and_finds_wrong_totals(monkeypatch):
    case, device = ExpandedCase("gpu", 32, 16, 32, 64, "bfloat16"), jax.devices()[0]
    right = partial(backends.kernel_attend("gpu"), interpret=True)

    def wrong(*arrays, **options):
        result, log_total = right(*arrays, **options)
        return result, log_total / np.log(2)

    faults = []
    for kernel in right, wrong:
        monkeypatch.setattr(backends, "kernel_attend", lambda _, kernel=kernel: kernel)
        faults.append(selftest.compare(case.kernel, case.reference, case.arguments(), device))
    assert faults[0] is None
    assert "differs" in faults[1].cause
