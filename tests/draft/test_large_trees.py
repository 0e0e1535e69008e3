"""Trees of 64 nodes and depth 8, drafted as a GPU does it, against the oracles."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from eaglejax.config import TreeShape
from eaglejax.draft.tree import Tree
from tests.draft.block_cases import DEPTH, named
from tests.draft.test_eagle import path_logits
from tests.drafting import Stepper, eagle2, paths_of
from tests.goldens import golden
from tests.platforms import forms_of

LARGE, SEED = TreeShape(depth=8, width=4, size=64), 3
PROMPT = [3, 17, 9, 30, 1, 22, 8, 8, 39, 14, 5]


@pytest.fixture(autouse=True, scope="module")
def _a_gpus_forms():
    with forms_of("cuda"):
        yield


def oracle_trees(target, head, prompt, shape, rater, ids):
    """Check some rounds' drafts and what was accepted of them, and return each round's paths."""
    trees = []
    for temperature in (0.0, 1.5):
        stepper = Stepper(target, head, prompt, shape, temperature, SEED)
        stepper.settings = replace(stepper.settings, fewest_tokens=8)
        for _ in range(2):
            text, (tree, _) = stepper.tokens, stepper.propose()
            paths, _ = eagle2(rater(text), ids, len(text), shape, temperature, (0, SEED))
            assert paths_of(tree) == paths
            accepted, truth = stepper.verify(tree), stepper.tokens[len(text) :]
            assert accepted == max(len(p) for p in [[], *paths] if p == truth[: len(p)])
            trees.append(paths)
    return trees


def test_an_eagle_head():
    case = golden()
    rater, ids = lambda text: partial(path_logits, case, text), np.asarray(case.head.target_ids)
    trees = oracle_trees(case.target, case.head, PROMPT, LARGE, rater, ids)
    assert {len(paths) for paths in trees} == {63}
    assert max(len(path) for paths in trees for path in paths) == 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["DSpark of speculators", "DFlash 2", "P-EAGLE"])
def test_a_one_pass_head(name, tmp_path):
    case, shape = named(name), TreeShape(DEPTH, width=5 if "DSpark" in name else 4, size=64)
    oracle_trees(*case.load(tmp_path), PROMPT, shape, case.rater, case.ids)


def test_a_block_head_stops_where_its_next_level_is_too_unlikely(tmp_path):
    case, shape = named("JetSpec"), TreeShape(DEPTH, width=4, size=40, min_probability=0.01)
    trees = oracle_trees(*case.load(tmp_path), PROMPT, shape, case.rater, case.ids)
    assert min(map(len, trees)) < shape.size - 1


@pytest.mark.parametrize("nodes", [1, 32, 33, 64])
def test_ancestors_are_the_path_from_the_root(nodes):
    """The first tree is a chain, and the others are random."""
    earlier = np.maximum(np.arange(nodes), 1)
    parents = np.int32([earlier - 1, *np.random.default_rng(0).integers(0, earlier, (3, nodes))])
    expected = np.tile(np.eye(nodes, dtype=bool), (len(parents), 1, 1))
    for row, node in np.ndindex(parents.shape):
        expected[row, node] |= expected[row, parents[row, node]]
    tree = Tree(parents, parents, np.full(len(parents), nodes), np.float32(parents))
    np.testing.assert_array_equal(jax.jit(Tree.ancestors)(tree), expected)
