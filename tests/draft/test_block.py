"""Heads that draft in one pass: their trees, through the real round, against the oracle's."""

import heapq

import numpy as np
import pytest

from eaglejax.config import TreeShape
from tests import oracle
from tests.draft.block_cases import CASES, DEPTH, named
from tests.drafting import Stepper, eagle2, paths_of

PROMPT = [3, 17, 9, 30, 1, 22, 8, 8, 39, 14, 5]
TREE = TreeShape(DEPTH, width=3, size=14)
SEED = 3
LIKE_OTHERS = ("JetSpec", "DSpark in place", "DFlash of DeepSpec")


def rounds(case, folder, shape, temperature):
    """Each round's text and drafted paths. What was accepted must be the longest right path."""
    stepper = Stepper(*case.load(folder), PROMPT, shape, temperature, SEED, chunk=4, logit_rows=3)
    for _ in range(5):
        text, (tree, _) = stepper.tokens, stepper.propose()
        yield text, paths_of(tree)
        accepted, truth = stepper.verify(tree), stepper.tokens[len(text) :]
        assert accepted == max(len(p) for p in [[], *paths_of(tree)] if p == truth[: len(p)])


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in LIKE_OTHERS)) for name in CASES],
)
def test_each_tree_is_the_oracles_with_the_verifiers_noise(name, tmp_path):
    case = CASES[name]
    for temperature in (0.0, 2.0):
        for text, paths in rounds(case, tmp_path, TREE, temperature):
            assert (
                paths
                == eagle2(case.rater(text), case.ids, len(text), TREE, temperature, (0, SEED))[0]
            )


def test_a_tree_as_wide_as_it_is_large_holds_the_likeliest_paths(tmp_path):
    """DDTree's best-first search."""
    case, shape = named("JetSpec"), TreeShape(DEPTH, width=11, size=12)
    for text, paths in rounds(case, tmp_path, shape, 0.0):
        rate, heap, best = case.rater(text), [(0.0, [])], []
        while len(best) < shape.size:
            cost, path = heapq.heappop(heap)
            best.append(path)
            for token, score in enumerate(
                oracle.log_softmax(rate(path)) if len(path) < DEPTH else ()
            ):
                heapq.heappush(heap, (cost - score, [*path, token]))
        assert paths == sorted(best[1:])


def test_a_shallow_tree_still_runs_the_whole_block(tmp_path):
    case = named("DFlash of DeepSpec")
    stepper = Stepper(*case.load(tmp_path), PROMPT, TreeShape(2, 1, 3))
    (logits,), rate = stepper.propose()[1], case.rater(stepper.tokens)
    np.testing.assert_allclose(logits, [rate([]), rate([0])], atol=1e-4)
