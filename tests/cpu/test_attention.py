import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.cpu.attention import attend

SCALE = 0.3

pytestmark = pytest.mark.usefixtures("kernels")


def prompt(context, count, window=10**6):
    """For each query: its first visible slot, its tree's start, and its ancestors."""
    return [(max(0, slot - window + 1), slot, [0]) for slot in range(context, context + count)]


def tree(context, count, first=0):
    rng = np.random.default_rng(count)
    paths = [[0]]
    for node in range(1, count):
        paths.append([*paths[rng.integers(node)], node])
    return [(first, context, path) for path in paths]


def visible_slots(query):
    first, start, path = query
    return [*range(first, start), *(start + node for node in path)]


def make_case(sequences, heads=9, kv_heads=3, head_size=64, page_size=16, dtype=jnp.float32):
    """The kernel's arguments and the answer. What no query sees is NaN or a page that is absent."""
    rng = np.random.default_rng(0)
    queries = [query for sequence in sequences for query in sequence]
    tokens = len(queries) + 3
    seen = [sorted({slot for query in s for slot in visible_slots(query)}) for s in sequences]
    lengths = [max(slots, default=-1) + 1 for slots in seen]
    max_pages = max(lengths) // page_size + 2
    pages = rng.permutation(len(sequences) * max_pages).reshape(len(sequences), max_pages)
    table = np.full(pages.shape, 10**9)
    pool = np.full((pages.size, kv_heads, page_size, 2 * head_size), np.nan, dtype)
    q = rng.normal(size=(tokens, heads, head_size)).astype(np.float32)
    expected = np.zeros(q.shape)
    starts = np.cumsum([0, *map(len, sequences)])
    for b, sequence in enumerate(sequences):
        entries, offsets = np.divmod(np.array(seen[b], int), page_size)
        table[b, entries] = pages[b, entries]
        pool[table[b, entries], :, offsets] = rng.normal(size=(len(entries), *pool.shape[1::2]))
        for token, query in enumerate(sequence, starts[b]):
            entries, offsets = np.divmod(visible_slots(query), page_size)
            rows = pool[table[b, entries], :, offsets].astype(np.float64)
            keys, values = np.split(rows.repeat(heads // kv_heads, 1), 2, -1)
            weights = np.exp(SCALE * np.einsum("hd,shd->hs", q[token], keys))
            expected[token] = np.einsum("hs,shd->hd", weights / weights.sum(1)[:, None], values)

    first_visible, tree_start = np.zeros((2, tokens), np.int32)
    words = max((path[-1] for *_, path in queries), default=0) // 32 + 1
    ancestors = np.zeros((tokens, words), np.uint32)
    for token, (first, start, path) in enumerate(queries):
        first_visible[token], tree_start[token] = first, start
        for node in path:
            ancestors[token, node // 32] |= 1 << node % 32
    arguments = (q, pool, starts, table, np.array(lengths), first_visible, tree_start, ancestors)
    return [jnp.asarray(array) for array in arguments], expected


def check(sequences, **shape):
    arguments, expected = make_case(sequences, **shape)
    np.testing.assert_allclose(attend(*arguments, scale=SCALE), expected, atol=3e-5)


MIXED = [[], tree(130, 6), prompt(0, 70), [], prompt(200, 1), tree(50, 70, first=1), []]


@pytest.mark.parametrize(
    "sequences",
    [
        pytest.param([prompt(0, 1)], id="first token"),
        pytest.param([tree(700, 6)], id="split context"),
        pytest.param([tree(60, 100)], id="four ancestor words"),
        pytest.param([prompt(300, 90, window=20), tree(300, 5, first=250)], id="windows"),
        pytest.param([prompt(n, 1) for n in range(0, 140, 7)], id="many sequences"),
        pytest.param([prompt(400, 1), prompt(3, 1)], id="empty splits"),
        pytest.param([[], []], id="no queries"),
    ],
)
def test_matches_numpy(sequences):
    check(sequences)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "page_size"),
    [(4, 2, 8, 4), (2, 2, 16, 1), (7, 1, 22, 5), (4, 1, 80, 128), (1, 1, 512, 16), (100, 1, 4, 8)],
)
def test_any_shape(heads, kv_heads, head_size, page_size, dtype):
    check(
        MIXED, heads=heads, kv_heads=kv_heads, head_size=head_size, page_size=page_size, dtype=dtype
    )


def test_huge_scores_do_not_overflow():
    (q, *rest), _ = make_case([tree(300, 4)])
    assert jnp.isfinite(attend(q * 1e6, *rest, scale=SCALE)).all()


def test_keeps_the_dtype_of_the_queries_under_jit():
    (q, *rest), expected = make_case([tree(20, 4)])
    out = jax.jit(attend, static_argnames="scale")(q.astype(jnp.bfloat16), *rest, scale=SCALE)
    assert out.dtype == jnp.bfloat16
    np.testing.assert_allclose(out.astype(jnp.float32), expected, atol=0.05)


def test_refuses_what_it_cannot_read():
    (q, pool, *rest), _ = make_case([tree(20, 4)])
    with pytest.raises(ValueError, match="do not agree"):
        attend(q[1:], pool, *rest, scale=SCALE)
    with pytest.raises(NotImplementedError, match="float16"):
        attend(q, pool.astype(jnp.float16), *rest, scale=SCALE)
