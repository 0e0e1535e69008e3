"""One suite for every back end. On a CPU, `auto` is native and the Pallas kernels interpreted."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.ops.attention import BACKENDS, paged_attention
from eaglejax.ops.attention.layout import write_rows
from eaglejax.ops.attention.norm_rope import isolate_overflow
from tests.pallas.cases import (
    IDLE,
    LATENT,
    MOSAIC_RUNS,
    ON_GPU,
    Case,
    assert_close,
    block,
    decode,
    prompt,
    tree,
)

MIXED = IDLE, prompt(21), decode(37), IDLE, IDLE, tree(13, 30), prompt(9, cached=16), IDLE
TINY = Case((prompt(6), IDLE, tree(5, 7)), head_size=8, page_size=4)
latent = partial(Case, **LATENT, values_in_keys=True, dtype="bfloat16")

CASES = {
    "mixed, group of 3": Case(MIXED, heads=9, kv_heads=3),
    "mixed, bfloat16": Case(MIXED, heads=8, head_size=128, dtype="bfloat16"),
    "float16": Case((prompt(9), decode(70), tree(13, 30)), dtype="float16"),
    "long contexts": Case((decode(1100), tree(64, 500), decode(0)), kv_heads=1),
    "window": Case((prompt(70), decode(700), tree(40, 90)), heads=2, window=24),
    "drafting": Case((tree(8, 45, drafted=100), prompt(4, cached=1), block(40, 110)), first_slot=1),
    "head size 256": Case((tree(20, 40), decode(3)), head_size=256, page_size=32),
    "head size 512": Case((prompt(18, 30), tree(7, 5)), head_size=512, dtype="bfloat16"),
    "one token, many idle": Case((*[IDLE] * 40, decode(50), *[IDLE] * 23), padding=0),
    "only padding": Case((IDLE, IDLE)),
    "latent": latent((prompt(3), IDLE, decode(200), tree(4, 62)), heads=20, page_size=64),
    "latent, 128 heads, FP8": latent(
        (tree(3, 20),), heads=128, padding=1, pool_dtype="float8_e4m3fn"
    ),
    "values narrower than keys": Case(
        (prompt(9, 70), tree(5, 3)), heads=2, head_size=192, value_size=128
    ),
}

# The Mosaic GPU kernel takes only bfloat16, and has edges of its own at blocks of 64 slots.
MOSAIC_CASES = {
    **{name: case for name, case in CASES.items() if name not in ("head size 512", "float16")},
    "long contexts": replace(CASES["long contexts"], page_size=64),
    "wide window": Case((prompt(40, 250), tree(9, 300)), kv_heads=1, window=200, page_size=1024),
    "FP8 pool": Case(
        (prompt(5), decode(270), tree(13, 30)),
        kv_heads=1,
        head_size=128,
        pool_dtype="float8_e4m3fn",
    ),
    # Whole pages between the text and these nodes are unseen, so their entries are garbage.
    "drafting": Case(
        (tree(2, 130, drafted=200), prompt(4, cached=1), block(40, 110)), kv_heads=1, first_slot=1
    ),
}
if ON_GPU:  # more jobs than programs, which would take the interpreter minutes
    runs = prompt(130, 200), tree(32, 650), *map(decode, range(0, 700, 21))
    MOSAIC_CASES["full device"] = Case(runs, heads=16, kv_heads=8, head_size=128)

RUNNABLE = [backend for backend in BACKENDS if backend != "mosaic" or MOSAIC_RUNS]

build = cache(Case.build)


@pytest.fixture(params=RUNNABLE)
def backend(request):
    return request.param


def suited(case, backend):
    if backend != "mosaic":
        return case
    sizes = {"head_size": max(case.head_size, 64), "page_size": max(case.page_size, 16)}
    return replace(case, dtype="bfloat16", **sizes)


SLOWEST = {("mosaic", "wide window"), ("mosaic", "long contexts")}


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        pytest.param(
            backend,
            suited(case, backend),
            id=f"{backend}-{name}",
            marks=[pytest.mark.exhaustive] * ((backend, name) in SLOWEST),
        )
        for backend in RUNNABLE
        for name, case in (MOSAIC_CASES if backend == "mosaic" else CASES).items()
    ],
)
def test_matches_the_oracle(backend, case):
    if case.dtype == "float16" and backend == jax.default_backend() == "tpu":
        pytest.skip("a TPU has no float16")
    (q, pool, seen), expected = build(case)
    options = {"scale": case.scale, "backend": backend, "value_size": case.value_size}
    out = paged_attention(q, pool, seen, **options)
    assert out.dtype == q.dtype
    assert_close(out, expected)
    np.testing.assert_array_equal(out[seen.query_starts[-1] :], 0)


def test_a_nan_stays_in_its_own_sequence(backend):
    case = suited(CASES["mixed, group of 3"], backend)
    (q, pool, seen), expected = build(case)
    pool = pool.at[seen.page_table[1, 0]].set(jnp.nan)
    out = paged_attention(q, pool, seen, scale=case.scale, backend=backend)
    others = slice(seen.query_starts[2], None)
    assert_close(out[others], expected[others])


def test_an_overflow_spoils_only_the_queries_that_see_it(backend):
    """Or a wrong draft could end its request, and one prompt spoil the prefix of others."""
    case = suited(CASES["mixed, group of 3"], backend)
    (q, pool, seen), expected = build(case)
    sequence, node = 5, 2
    first, end = seen.query_starts[sequence : sequence + 2]
    entry, offset = divmod(seen.tree_start[first] + node, case.page_size)
    ones = jnp.ones((1, case.kv_heads, case.head_size))
    place = seen.page_table[sequence, entry][None], offset[None]
    pool = write_rows(pool, *place, *isolate_overflow(ones, ones.at[..., 3].set(jnp.inf)))
    out = np.asarray(paged_attention(q, pool, seen, scale=case.scale, backend=backend))

    spoilt = np.zeros(len(q), bool)
    spoilt[first:end] = seen.ancestors[first:end, 0] >> node & 1
    assert 0 < spoilt.sum() < end - first - 1
    assert np.isnan(out[spoilt]).all()
    assert_close(out[~spoilt], expected[~spoilt])


def test_tiny_shapes_work_inside_loops(backend):
    if backend == jax.default_backend():
        pytest.skip("only the interpreter takes such small heads")
    case = suited(TINY, backend)
    (q, pool, seen), expected = build(case)
    attend = partial(paged_attention, pool=pool, visibility=seen, scale=case.scale, backend=backend)

    def attend_once(trips, q):
        loop = jax.lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, attend(s[1])), (1, q))
        return trips + 1, loop[1]

    _, outs = jax.jit(partial(jax.lax.scan, attend_once))(0, jnp.stack([q, q]))
    assert_close(outs, np.stack([expected, expected]))


def test_works_with_jit_disabled():
    arguments, expected = build(TINY)
    with jax.disable_jit():
        assert_close(paged_attention(*arguments, scale=TINY.scale), expected)
