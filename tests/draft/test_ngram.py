from dataclasses import replace
from unittest import mock

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from eaglejax.config import TreeShape
from eaglejax.draft import ngram
from eaglejax.draft.base import DraftInputs
from eaglejax.draft.ngram import NgramDrafter, WithNgram
from eaglejax.draft.tree import ROOT, DraftCandidates

SHAPE = TreeShape(5, 1, 6)
LOOKUP = NgramDrafter(shortest=2, longest=4)


def inputs(tokens, lengths, depth=SHAPE.depth):
    """About the last of the texts."""
    rows, sizes = np.int32([len(tokens) - 1]), np.int32([SHAPE.size])
    return DraftInputs(
        tokens, rows, lengths, None, None, sizes, depth, -np.inf, SHAPE, logit_rows=1
    )


def padded(text):
    """What lies past the end is stale text, which must not match."""
    return np.int32([np.zeros(24), np.resize(text, 24)]), np.int32([len(text)])


@jax.jit
def looked_up(tokens, lengths, depth):
    with mock.patch.object(ngram, "FIRST_SPAN", 3):  # so that short texts reach every span
        candidates, _ = LOOKUP.propose(None, inputs(tokens, lengths, depth), None, [])
    return candidates.best(SHAPE.size, np.int32([SHAPE.size]), -np.inf)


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


class CountedTexts:
    """Stands in for the array of texts, and counts the tokens that are read from it."""

    def __init__(self, capacity):
        self.shape, self.tokens_read = (1, capacity), 0

    def __getitem__(self, index):
        tokens = np.zeros(self.shape, np.int32)[index]
        self.tokens_read += tokens.size
        return tokens


def test_a_short_text_costs_little_in_a_large_capacity():
    capacity = 2**16

    def tokens_read(length):
        texts = CountedTexts(capacity)
        with jax.disable_jit():  # so that only the chosen branch runs
            LOOKUP.chain(replace(inputs([[]], np.int32([length])), token_ids=texts))
        return texts.tokens_read

    assert 10 * tokens_read(100) < capacity <= tokens_read(capacity)


class Fixed:
    """Guesses 9, or 3 and then 8."""

    def propose(self, target, inputs, pages, pools):
        scores = np.log(np.float32([[0.5, 0.1, 0.09]]))
        return DraftCandidates(np.int32([[9, 3, 8]]), np.int32([[ROOT, ROOT, 1]]), scores), pools


def test_its_chain_joins_a_tree_without_repeating_a_node():
    candidates, _ = WithNgram(Fixed(), LOOKUP).propose(
        None, inputs(*padded([1, 2, 3, 4, 1, 2])), None, []
    )
    tree = jax.device_get(candidates.best(9, np.int32([9]), -np.inf))
    paths = [()]
    for node in range(1, tree.sizes[0]):
        paths.append((*paths[tree.parents[0, node]], int(tree.tokens[0, node])))
    chain = (3, 4, 1, 2, 3)
    assert sorted(paths[1:]) == sorted([(9,), (3, 8), *(chain[:n] for n in range(1, 6))])
