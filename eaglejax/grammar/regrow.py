"""A drafter's tree, grown again under a grammar: best first, with a mask for each node.

What the grammar forbids is dropped, and its odds go to its siblings. What it forces is certain, so
it is as good a draft as its parent, whether or not the drafter thought of it.
"""

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from eaglejax.grammar.matcher import Matcher, TokenSet
from eaglejax.grammar.messages import MaskedTree, Offer

TREE_SECONDS = 0.02  # of CPU time, after which a tree is left as it is
LEAST_LEGAL = 1e-3  # of a node's odds. Less may be only rounding
UNGUESSED = -1


class Candidate(NamedTuple):
    cost: float  # minus the log-probability of its path
    path: tuple[int, ...]
    parent: int  # in the new tree
    guess: int  # its place in the drafter's, or UNGUESSED


class Guess(NamedTuple):
    node: int
    odds: float  # given its parent


def regrow(matcher: Matcher, offer: Offer) -> MaskedTree:
    tree, guesses = MaskedTree([], [], []), _by_parent(offer)
    candidates, until = [Candidate(0.0, (), 0, 0)], time.process_time() + TREE_SECONDS
    while candidates:
        best, node = heapq.heappop(candidates), len(tree.tokens)
        allowed = matcher.allowed_after(best.path)
        tree.tokens.append(best.path[-1] if best.path else 0)
        tree.parents.append(best.parent)
        tree.masks.append(matcher.alphabet.mask(allowed))
        if node + 1 == offer.size or time.process_time() > until:
            break
        for token, guess in _children(allowed, guesses[best.guess]):
            cost, ends = best.cost - math.log(guess.odds), matcher.alphabet.endings >> token & 1
            if -cost > offer.floor and not ends:  # nothing follows an EOS, so it needs no node
                heapq.heappush(candidates, Candidate(cost, (*best.path, token), node, guess.node))
    return tree


def _by_parent(offer: Offer) -> dict[int, dict[int, Guess]]:
    guesses: dict[int, dict[int, Guess]] = defaultdict(dict)
    for node, (token, parent) in enumerate(zip(offer.tokens, offer.parents, strict=True)):
        if node and (odds := math.exp(offer.scores[node] - offer.scores[parent])) > 0:
            guesses[parent].setdefault(token, Guess(node, odds))
    return guesses


def _children(allowed: TokenSet, guesses: Mapping[int, Guess]) -> Iterator[tuple[int, Guess]]:
    if allowed.bit_count() == 1:
        forced = allowed.bit_length() - 1
        yield forced, Guess(guesses[forced].node if forced in guesses else UNGUESSED, 1.0)
        return
    legal = {token: guess for token, guess in guesses.items() if allowed >> token & 1}
    lost = sum(guess.odds for token, guess in guesses.items() if token not in legal)
    for token, guess in legal.items():
        yield token, Guess(guess.node, min(guess.odds / max(1 - lost, LEAST_LEGAL), 1.0))
