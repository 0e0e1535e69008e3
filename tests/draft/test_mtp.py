"""MTP layers and assistants. Any drafter gives the right text, so these look at the drafts."""

import numpy as np
import pytest

from eaglejax.config import TreeShape
from tests.drafting import Stepper, eagle2, paths_of
from tests.models.references import OWN_DRAFTERS, TOKENS, VOCAB, WINDOW, sampled

TREE = TreeShape(depth=5, width=2, size=19)  # all that grows, so every level runs
IDS, TEXT = np.arange(VOCAB), TOKENS[0].tolist()


def best_nodes_logits(stepper, levels):
    logits = np.full((len(levels), VOCAB), -np.inf)
    for depth, (level, ids) in enumerate(zip(levels, stepper.token_ids, strict=True)):
        logits[depth, ids[0]] = level[0]
    return logits


@pytest.mark.parametrize(
    "name", ["three-layers", "clustered", *sampled(["one-layer", *OWN_DRAFTERS])]
)
def test_trees_and_logits_are_transformers_in_every_round(reference, name):
    """From a prompt past the window, read in chunks; and from one shorter than the head is deep."""
    case, accepted = reference(name), []
    for prompt, temperature in ((TEXT[: 3 * WINDOW], 0.0), (TEXT[:1], 4.0)):
        stepper = Stepper(case.target, case.head, prompt, TREE, temperature, seed=3, chunk=7)
        for _ in range(4):
            text, (tree, levels) = stepper.tokens, stepper.propose()
            logits = case.drafting(text)
            paths, leaders = eagle2(logits, IDS, len(text), TREE, temperature, (0, 3))
            expected = [logits(path) for path in leaders]
            np.testing.assert_allclose(best_nodes_logits(stepper, levels), expected, atol=2e-4)
            assert paths_of(tree) == paths
            accepted.append(stepper.verify(tree))
    assert min(accepted) == 0 < max(accepted)


@pytest.mark.parametrize("name", ["three-layers", "clustered"])
def test_the_oracle_drafts_as_the_loop_in_transformers_does(reference, name):
    case, text = reference(name), TEXT[: 3 * WINDOW]
    chain = case.their_chain(text)
    drafts = chain.argmax(-1).tolist()
    np.testing.assert_allclose(
        [case.drafting(text)(drafts[:n]) for n in range(3)], chain, atol=1e-4
    )
