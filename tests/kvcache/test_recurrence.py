"""Prompts, trees, commits and snapshots on the flat axis, against a token at a time in NumPy."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from eaglejax.kvcache.paged import Accepted, Decoding, Pages, Queries, Ragged
from eaglejax.kvcache.specs import PoolSizes, StateSpec, zeros
from eaglejax.models.config import RecurrentConfig
from eaglejax.models.deltanet import Dynamics, recur
from eaglejax.ops.recurrent import selftest
from eaglejax.ops.recurrent.layout import HeadShape
from tests.pallas.cases import MOSAIC_RUNS

HEADS, GROUP, KEY, VALUE, TAPS = 2, 2, 32, 32, 4
HEAD = HeadShape(GROUP, KEY, VALUE, TAPS, "float32")
SPEC = StateSpec(HEADS, HEAD, is_draft=False)
CHANNELS, TOKENS, NODES, SEQUENCES, PAGE = HEAD.channels, 160, 12, 4, 4
SIZES = PoolSizes(PAGE, 1, sequences=SEQUENCES, snapshots=3)
DYNAMICS = Dynamics(RecurrentConfig(HEADS, HEADS * GROUP, KEY, VALUE, TAPS), HEAD, nnx.Rngs(0))
WEIGHTS, RATES = np.float64(DYNAMICS.taps[...]), np.exp(DYNAMICS.A_log[...]).reshape(HEADS, GROUP)
TREES, PLAIN = Decoding(SEQUENCES, NODES), Decoding(SEQUENCES, 1)


def random_rows(random, count):
    """Each row is its inputs, then the projections for g and for b."""
    return list(random.normal(size=(count, HEADS, CHANNELS + 2 * GROUP)))


def split(rows):
    return np.split(np.float32(rows), [CHANNELS, CHANNELS + GROUP], axis=-1)


def outputs_of(text):
    """The definition, in float64."""
    inputs, a, b = map(np.float64, split(text))
    g, b = -RATES * np.log1p(np.exp(a)), 1 / (1 + np.exp(-b))
    padded = np.pad(inputs, ((TAPS - 1, 0), (0, 0), (0, 0)))
    state, outputs = np.zeros((HEADS, GROUP, KEY, VALUE)), []
    for t in range(len(text)):
        mixed = np.einsum("thc,htc->hc", padded[t : t + TAPS], WEIGHTS)
        q, k, v = np.split(mixed / (1 + np.exp(-mixed)), [KEY, 2 * KEY], axis=-1)
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        state = state * np.exp(g[t])[..., None, None]
        recalled = np.einsum("hk,hgkv->hgv", k, state)
        update = b[t][..., None] * (v.reshape(HEADS, GROUP, VALUE) - recalled)
        state = state + np.einsum("hk,hgv->hgkv", k, update)
        outputs.append(np.einsum("hk,hgkv->hgv", q, state) / np.sqrt(KEY))
    return np.array(outputs)


def lines(parents):
    """Each node's path from the root."""
    found = []
    for node, parent in enumerate(parents):
        found.append([*(found[parent] if node else []), node])
    return found


@jax.jit
def one_round(pages, queries, pool, rows, last):
    outputs, pending = recur(DYNAMICS, pages.attend(queries), pool, *rows)
    one_each = Ragged.pack(jnp.ones(SEQUENCES, int), SEQUENCES)
    return outputs, Accepted(pages, queries, one_each, last, None).fold(SPEC, [pending])[0]


class Device:
    """Its pool starts as NaN, and so do the rows of padding."""

    def __init__(self, batches, backend="xla", seed=0):
        self.pages = Pages(np.zeros((2, SEQUENCES, 100), np.int32), SIZES, backend, batches)
        self.snapshots, self.random = self.pages.tables[1], np.random.default_rng(seed)
        self.pool = jax.tree.map(lambda x: x + jnp.nan, zeros(SPEC.abstract_pool(SIZES, None)))
        self.texts = [[] for _ in range(SEQUENCES)]

    def lay_out(self, work, decoding):
        """`work` has each sequence's prompt tokens, its nodes' parents, and the last accepted."""
        slots, roots = np.zeros((2, TOKENS), np.int32)
        ancestors, counts, accepted, row = np.zeros((TOKENS, NODES), bool), [], [], 0
        ancestors[:, 0] = True
        for who, text in enumerate(self.texts):
            known, parents, last = work.get(who, (0, [], 0))
            counts.append(known + len(parents))
            accepted.append(row + known + last)
            own = slice(row, row + counts[-1])
            slots[own] = len(text) + np.arange(counts[-1])
            roots[own] = np.minimum(slots[own], len(text) + known)
            for node, line in enumerate(lines(parents)):
                ancestors[row + known + node, line] = True
            row += counts[-1]
        rows = Ragged.pack(np.int32(counts), TOKENS)
        queries = Queries(rows, slots, rows.live, roots, ancestors, slots, decoding=decoding)
        return queries, np.int32(accepted)

    def step(self, work, decoding=None, spoilt=None):
        (queries, accepted), rows, expected = self.lay_out(work, decoding), [], []
        for who, (count, parents, last) in sorted(work.items()):
            text = self.texts[who]
            known, nodes = (random_rows(self.random, n) for n in (count, len(parents)))
            if spoilt is not None:
                nodes[spoilt][:, 0] = np.inf
            text += known
            expected += list(outputs_of(text)[-count:]) if count else []
            for line in lines(parents):
                with np.errstate(invalid="ignore", over="ignore"):
                    expected.append(outputs_of(text + [nodes[i] for i in line])[-1])
            rows += known + nodes
            text += [nodes[i] for i in lines(parents)[last]]
        padded = split(rows + [rows[0] * np.nan] * (TOKENS - len(rows)))
        results = one_round(self.pages, queries, self.pool, padded, accepted)
        outputs, self.pool = jax.device_get(results)
        np.testing.assert_allclose(outputs[: len(rows)], expected, atol=2e-6)
        assert not outputs[len(rows) :].any()
        return outputs

    def random_tree(self):
        size = self.random.integers(1, NODES + 1)
        parents = [0] + [self.random.integers(max(n - 3, 0), n) for n in range(1, size)]
        return 0, parents, self.random.integers(size)


@pytest.fixture(params=[True, False], ids=["batched", "one at a time"])
def device(request):
    return Device(request.param)


def test_prompts_in_chunks_and_trees_share_steps(device):
    device.step({0: (130, [0], 0), 1: (0, [0], 0), 3: (2, [0, 0, 1], 2)})
    device.step({0: device.random_tree(), 1: (70, [0], 0), 2: (1, [0], 0)})
    for decoding in (None, TREES) * 2:
        playing = device.random.permutation(SEQUENCES)[: device.random.integers(1, 5)]
        device.step({who: device.random_tree() for who in playing}, decoding)
        device.step({who: (0, [0], 0) for who in playing}, decoding and PLAIN)


@pytest.mark.parametrize("pages", [2, 3, 4, 5], ids=["prompt", "root", "mid-path", "end of path"])
def test_a_snapshot_is_the_state_one_token_before_its_page_ends(device, pages):
    device.snapshots[0, pages - 1] = SEQUENCES + 1
    device.step({0: (10, [0], 0)})
    device.step({0: (0, [0, 0, 0, 2, 3, 3, 5, 6, 7, 8, 9], 9)}, TREES)
    device.step({0: device.random_tree()})
    for who in (1, 2):  # the first to resume must leave it as it was
        device.snapshots[who] = device.snapshots[0]
        device.texts[who] = device.texts[0][: pages * PAGE - 1]
        device.step({0: device.random_tree(), who: (who - 1, [0, 0], 1)})


def test_a_path_can_take_a_snapshot_at_every_page_and_a_plain_step_one(device):
    device.snapshots[0, :3] = SEQUENCES + np.arange(3)
    device.step({0: (1, [0], 0)})
    device.step({0: (0, [0], 0)}, PLAIN)
    device.step({0: (0, [0, *range(NODES - 1)], NODES - 1)}, TREES)
    device.snapshots[1:] = device.snapshots[0]
    device.texts[1:] = [device.texts[0][: pages * PAGE - 1] for pages in (1, 2, 3)]
    device.step({who: (0, [0], 0) for who in range(SEQUENCES)}, PLAIN)


def test_a_prompts_snapshot_may_overwrite_the_one_that_it_resumes_from(device):
    device.snapshots[:, 0] = device.snapshots[1:, 2] = SEQUENCES
    device.step({0: (5, [0], 0)})
    device.texts[1] = device.texts[0][: PAGE - 1]
    device.step({0: device.random_tree(), 1: (12, [0], 0)})
    device.texts[2] = device.texts[1][: 3 * PAGE - 1]
    device.step({1: device.random_tree(), 2: (3, [0], 0)})


def test_a_draft_that_overflows_spoils_only_its_descendants(device):
    device.step({0: (5, [0], 0)})
    outputs = device.step({0: (0, [0, 0, 0, 1, 2], 4)}, spoilt=1)
    assert np.isnan(outputs[:5]).any((1, 2, 3)).tolist() == [False, True, False, True, False]
    assert np.isfinite(device.step({0: (0, [0], 0)})).all()


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("decoding", [PLAIN, TREES, None], ids=["plain", "trees", "prompts"])
def test_only_a_step_that_may_hold_prompts_has_a_loop(platform, decoding):
    device = Device(batches=True)
    queries, last = device.lay_out({0: (0, [0], 0)}, decoding)
    rows = split(random_rows(device.random, TOKENS))
    traced = one_round.trace(device.pages, queries, device.pool, rows, last)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.while" in text) == (decoding is None)
    assert not any(name in text for name in ("stablehlo.case", "stablehlo.if", ".sort", "top_k"))


def test_a_long_run_of_one_token_that_is_never_forgotten_stays_exact():
    """The hardest system to solve: every key is alike, and b is nearly 1."""
    (row,) = random_rows(np.random.default_rng(0), 1)
    row[:, CHANNELS:] = [-50] * GROUP + [7] * GROUP
    found, _ = jax.jit(lambda rows: recur(DYNAMICS, None, None, *rows))(split([[row] * 150]))
    np.testing.assert_allclose(found[0], outputs_of([row] * 150), atol=2e-6)


@pytest.mark.skipif(not MOSAIC_RUNS, reason="this JAX cannot interpret Mosaic GPU")
class TestHoppersKernels:
    def test_prompts_trees_and_snapshots_match_the_definition(self):
        device = Device(batches=True, backend="mosaic")
        device.snapshots[1, :2] = SEQUENCES, SEQUENCES + 1
        device.step({1: (4, [0, 0, 0, 1, 3], 4), 3: (0, [0], 0)})
        device.snapshots[[0, 2]] = device.snapshots[1]
        device.texts[0], device.texts[2] = (device.texts[1][: n * PAGE - 1] for n in (1, 2))
        device.step({who: (0, [0], 0) for who in range(SEQUENCES)}, PLAIN)
        outputs = device.step({0: (0, [0, 0, 0, 1], 2)}, TREES, spoilt=1)
        assert np.isnan(outputs[:4]).any((1, 2, 3)).tolist() == [False, True, False, True]

    def test_a_snapshot_may_overwrite_its_source_after_one_token(self):
        device = Device(batches=True, backend="mosaic")
        device.pages = replace(device.pages, sizes=replace(SIZES, page_size=1))
        device.snapshots[0, 3:5] = SEQUENCES
        for known in (2, 2, 0):
            device.step({0: (known, [0], 0)})

    def test_the_self_test_passes_without_a_race(self):
        from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import get_races

        from eaglejax.pallas.attention.mosaic_refs import interpreter

        case = selftest.Case(replace(HEAD, dtype="bfloat16"))
        found = case.kernel(*case.arguments(), interpret=interpreter(detect_races=True))
        np.testing.assert_allclose(found, jax.jit(case.reference)(*case.arguments()), atol=1e-6)
        assert not get_races().races_found  # the interpreter only prints a race
