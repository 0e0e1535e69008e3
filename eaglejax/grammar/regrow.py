"""A drafter's tree, grown again under a grammar: best first, with a mask for each node.

What the grammar forbids is dropped, and its odds go to its siblings. Where few tokens are legal,
they share the odds that the drafter left over. So a forced token is certain, and is as good a draft
as its parent, whether or not the drafter thought of it.
"""

import heapq
import math
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.habits import Habits
from eaglejax.grammar.matcher import Matcher
from eaglejax.grammar.messages import Mask, MaskedTree, Offer

FEW = 256  # legal tokens. Among more, guessing is left to the drafter
TREE_SECONDS = 0.02  # of CPU time, after which a tree is left as it is
LEAST_LEGAL = 1e-3  # of a node's odds. Less may be only rounding


class Candidate(NamedTuple):
    cost: float  # minus the log-probability of its path
    path: tuple[int, ...]
    parent: int  # in the new tree


def regrow(root: Matcher, habits: Habits, offer: Offer) -> MaskedTree:
    tree, guesses = MaskedTree([], [], []), _guesses_by_path(offer)
    matchers: list[Matcher] = []
    candidates, until = [Candidate(0.0, (), 0)], time.process_time() + TREE_SECONDS
    while candidates:
        best, node = heapq.heappop(candidates), len(matchers)
        try:
            matcher = matchers[best.parent].after(best.path[-1]) if node else root
            mask, count = matcher.allowed()
        except EaglejaxError:  # which counts only if the target takes this path
            if not node:
                raise
            continue
        matchers.append(matcher)
        tree.tokens.append(best.path[-1] if node else 0)
        tree.parents.append(best.parent)
        tree.masks.append(mask)
        if not (room := offer.size - len(matchers)) or time.process_time() > until:
            break
        odds = _legal_part(guesses[best.path], mask)
        if count <= FEW:
            left, usual = max(1 - sum(odds.values()), 0), habits.odds(best.path, _members(mask))
            odds = {token: odds.get(token, 0) + left * share for token, share in usual.items()}
        for token in heapq.nlargest(room, odds, key=odds.__getitem__):
            cost = best.cost - math.log(odds[token]) if odds[token] else math.inf
            # Nothing follows an EOS, so it needs no node.
            if -cost > offer.floor and token not in root.alphabet.eos_ids:
                heapq.heappush(candidates, Candidate(cost, (*best.path, token), node))
    return tree


def _guesses_by_path(offer: Offer) -> dict[tuple[int, ...], dict[int, float]]:
    """The odds of each token that the drafter put after each path."""
    guesses: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
    paths: list[tuple[int, ...]] = [()]
    for token, parent, score in list(zip(*offer[:3], strict=True))[1:]:
        if score == -math.inf:  # and so are the rest
            break
        guesses[paths[parent]].setdefault(token, math.exp(min(score - offer.scores[parent], 0)))
        paths.append((*paths[parent], token))
    return guesses


def _legal_part(guesses: Mapping[int, float], mask: Mask) -> dict[int, float]:
    legal = {token: odds for token, odds in guesses.items() if mask[token // 8] >> token % 8 & 1}
    kept = max(1 - sum(odds for token, odds in guesses.items() if token not in legal), LEAST_LEGAL)
    return {token: min(odds / kept, 1) for token, odds in legal.items()}


def _members(mask: Mask) -> set[int]:
    places = (found.start() for found in re.finditer(rb"[^\0]", mask))
    return {8 * place + bit for place in places for bit in range(8) if mask[place] >> bit & 1}
