import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from eaglejax.config import TreeShape
from eaglejax.draft.lookup import LookupDrafter, WithLookup
from eaglejax.draft.protocol import Brief
from eaglejax.draft.tree import ROOT, Guesses

SHAPE = TreeShape(5, 1, 6)
LOOKUP = LookupDrafter(shortest=2, longest=4)


def brief(tokens, lengths, depth=SHAPE.depth):
    return Brief(tokens, lengths, None, None, None, depth, -np.inf, SHAPE)


def padded(text):
    """What lies past the end is stale text, which must not match."""
    return np.int32([np.resize(text, 24)]), np.int32([len(text)])


@jax.jit
def looked_up(tokens, lengths, depth):
    guesses, _ = LOOKUP.propose(None, brief(tokens, lengths, depth), None, [])
    return guesses.best(SHAPE.size, np.int32([SHAPE.size]), -np.inf)


def continuation(text, count):
    for size in range(LOOKUP.longest, LOOKUP.shortest - 1, -1):
        for end in range(len(text) - 1, size - 1, -1):
            if text[end - size : end] == text[-size:]:
                return (text[end:] * count)[:count]
    return []


@given(st.lists(st.integers(0, 2), min_size=1, max_size=24), st.integers(1, 5))
def test_it_copies_what_followed_the_longest_and_then_latest_match(text, depth):
    tree = jax.device_get(looked_up(*padded(text), depth))
    size = tree.sizes[0]
    assert tree.tokens[0, 1:size].tolist() == continuation(text, depth)
    assert tree.parents[0, 1:size].tolist() == list(range(size - 1))


class Fixed:
    """Guesses 9, or 3 and then 8."""

    def propose(self, target, brief, pages, pools):
        scores = np.log(np.float32([[0.5, 0.1, 0.09]]))
        return Guesses(np.int32([[9, 3, 8]]), np.int32([[ROOT, ROOT, 1]]), scores), pools


def test_its_chain_joins_a_tree_without_repeating_a_node():
    guesses, _ = WithLookup(Fixed(), LOOKUP).propose(
        None, brief(*padded([1, 2, 3, 4, 1, 2])), None, []
    )
    tree = jax.device_get(guesses.best(9, np.int32([9]), -np.inf))
    paths = [()]
    for node in range(1, tree.sizes[0]):
        paths.append((*paths[tree.parents[0, node]], int(tree.tokens[0, node])))
    chain = (3, 4, 1, 2, 3)
    assert sorted(paths[1:]) == sorted([(9,), (3, 8), *(chain[:n] for n in range(1, 6))])
