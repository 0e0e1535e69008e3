"""Prompts, trees, commits and snapshots on the flat axis, against a token at a time in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.kvcache.recurrence import Runs, fold, recur, recur_uncached
from eaglejax.kvcache.specs import PoolSizes, StateSpec, zeros
from eaglejax.models.deltanet import DeltaRule, Rows

HEADS, GROUP, KEY, VALUE, TAPS = 2, 3, 8, 5, 4
SPEC = StateSpec(HEADS, DeltaRule(GROUP, KEY, VALUE, TAPS, "float32"), is_draft=False)
CHANNELS, TOKENS, NODES, SEQUENCES, PAGE = 2 * KEY + GROUP * VALUE, 160, 12, 4, 4
SIZES = PoolSizes(PAGE, 1, sequences=SEQUENCES, snapshots=3)
WEIGHTS = np.float32(np.random.default_rng(0).normal(size=(HEADS, TAPS, CHANNELS)))


def random_rows(random, count):
    """Each row is its inputs, then g, then b."""
    inputs = random.normal(size=(count, HEADS, CHANNELS))
    gates = random.uniform(size=(2, count, HEADS, GROUP))
    return list(np.concatenate([inputs, -0.3 * gates[0], gates[1]], axis=-1))


def as_rows(rows):
    return Rows(*np.split(np.float32(rows), [CHANNELS, CHANNELS + GROUP], axis=-1))


def outputs_of(text):
    """The definition, in float64."""
    inputs, g, b = map(np.float64, as_rows(text))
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


@jax.jit
def one_round(runs, pool, rows, paths):
    outputs, pending = recur(SPEC, runs, pool, WEIGHTS, rows)
    return outputs, fold(SPEC, pending, runs, paths)


class Device:
    """Its pool starts as NaN, and so do the rows of padding."""

    def __init__(self, lanes, seed=0):
        self.lanes, self.random = lanes, np.random.default_rng(seed)
        self.pool = jax.tree.map(lambda x: x + jnp.nan, zeros(SPEC.abstract_pool(SIZES, None)))
        self.snapshots = np.zeros((SEQUENCES, 100), np.int32)
        self.texts = [[] for _ in range(SEQUENCES)]

    def step(self, work, spoilt=None):
        """`work` has each sequence's certain tokens, its nodes' parents, and the last accepted."""
        rows, expected, layout = [], [], []
        ancestors, paths = np.zeros((TOKENS, NODES), bool), np.zeros((SEQUENCES, NODES), bool)
        for who, text in enumerate(self.texts):
            certain, parents, last = work.get(who, (0, [], None))
            layout.append((len(rows), len(text), certain, len(parents)))
            if not parents:
                continue
            known, nodes = (random_rows(self.random, n) for n in (certain, len(parents)))
            if spoilt is not None:
                nodes[spoilt][:, 0] = np.inf
            text += known
            expected += list(outputs_of(text)[-certain:]) if certain else []
            lines = [[0]]
            for node, parent in enumerate(parents[1:], 1):
                lines.append([*lines[parent], node])
            for node, line in enumerate(lines):
                ancestors[len(rows) + certain + node, line] = True
                with np.errstate(invalid="ignore", over="ignore"):
                    expected.append(outputs_of(text + [nodes[i] for i in line])[-1])
            rows += known + nodes
            text += [nodes[i] for i in lines[last]]
            paths[who, lines[last]] = True
        runs = Runs(*np.int32(layout).T, ancestors, self.snapshots, SIZES, self.lanes)
        padded = as_rows(rows + [rows[0] * np.nan] * (TOKENS - len(rows)))
        outputs, self.pool = jax.device_get(one_round(runs, self.pool, padded, paths))
        np.testing.assert_allclose(outputs[: len(rows)], expected, atol=2e-5)
        assert not outputs[len(rows) :].any()
        return outputs

    def random_tree(self):
        size = self.random.integers(1, NODES + 1)
        parents = [0] + [self.random.integers(max(n - 3, 0), n) for n in range(1, size)]
        return 0, parents, self.random.integers(size)


@pytest.fixture(params=[3, pytest.param(1, marks=pytest.mark.exhaustive)])
def device(request):
    return Device(lanes=request.param)


def test_prompts_in_chunks_and_trees_share_steps(device):
    device.step({0: (130, [0], 0), 1: (0, [0], 0), 3: (2, [0, 0, 1], 2)})
    device.step({0: device.random_tree(), 1: (70, [0], 0), 2: (1, [0], 0)})
    for _ in range(6):
        playing = device.random.permutation(SEQUENCES)[: device.random.integers(1, 5)]
        device.step({who: device.random_tree() for who in playing})


@pytest.mark.parametrize("pages", [2, 3, 4, 5], ids=["prompt", "root", "mid-path", "end of path"])
def test_a_snapshot_is_the_state_one_token_before_its_page_ends(device, pages):
    device.snapshots[0, pages - 1] = SEQUENCES + 1
    device.step({0: (10, [0], 0)})
    device.step({0: (0, [0, 0, 0, 2, 3, 3, 5, 6, 7, 8, 9], 9)})
    device.step({0: device.random_tree()})
    for who in (1, 2):  # the first to resume must leave it as it was
        device.snapshots[who] = device.snapshots[0]
        device.texts[who] = device.texts[0][: pages * PAGE - 1]
        device.step({0: device.random_tree(), who: (who - 1, [0, 0], 1)})


def test_a_draft_that_overflows_spoils_only_its_descendants(device):
    device.step({0: (5, [0], 0)})
    outputs = device.step({0: (0, [0, 0, 0, 1, 2], 4)}, spoilt=1)
    assert np.isnan(outputs[:5]).any((1, 2, 3)).tolist() == [False, True, False, True, False]
    assert np.isfinite(device.step({0: (0, [0], 0)})).all()


def test_a_long_run_of_one_token_that_is_never_forgotten_stays_exact():
    """The hardest system to solve: every key is alike, and b is nearly 1."""
    (row,) = random_rows(np.random.default_rng(0), 1)
    row[:, CHANNELS:] = [0] * GROUP + [0.999] * GROUP
    found = jax.jit(partial(recur_uncached, SPEC))(WEIGHTS, as_rows([[row] * 150]))
    np.testing.assert_allclose(found[0], outputs_of([row] * 150), atol=2e-5)
