"""What tends to come next where a grammar leaves few tokens, judged from the answer so far.

Such places are mostly punctuation and spacing. They are seldom forced, since `"` and `":` are both
legal, and a drafter that has not seen the forced tokens before them has nothing to offer.

A drafter's tree, grown again under a grammar: best first, with a mask for each node.

What the grammar forbids is dropped, and its odds go to its siblings. Where few tokens are legal,
they share the odds that the drafter left over. So a forced token is certain, and is as good a draft
as its parent, whether or not the drafter thought of it.
"""

import heapq
import json
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.matcher import Matcher
from eaglejax.grammar.messages import Mask, MaskedTree, Offer

DOUBT = 0.3  # as a count: a context leaves this much to the next shorter one
CONTEXT = 2  # tokens

# An answer in JSON starts with the habits of these, each token of which counts for a little.
_SAMPLE = {"a": "b", "c": 1, "d": ["e", "f"], "g": {"h": "i"}, "j": "k"}
USUAL_JSON, USUAL_WEIGHT = (json.dumps(_SAMPLE), json.dumps(_SAMPLE, indent=2)), 0.3


class NgramPrior:
    """Counts of what followed each short context."""

    def __init__(self, usual: Iterable[Sequence[int]] = ()) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        self._recent: tuple[int, ...] = ()
        for tokens in usual:
            self.learn(tokens, USUAL_WEIGHT)
            self._recent = ()

    def learn(self, tokens: Sequence[int], weight: float = 1) -> None:
        for token in tokens:
            for context in _endings(self._recent):
                self._after[context][token] = self._after[context].get(token, 0) + weight
            self._recent = (*self._recent, token)[-CONTEXT:]

    def odds(self, drafts: tuple[int, ...], legal: Set[int]) -> dict[int, float]:
        """Of each legal token after these drafts. They sum to 1, so a forced token is certain."""
        odds, left = dict.fromkeys(legal, 0.0), 1.0
        for context in _endings((*self._recent, *drafts)[-CONTEXT:]):
            counts = self._after.get(context, {})
            seen = {token: counts[token] for token in counts.keys() & legal}
            share = left / (sum(seen.values()) + DOUBT)
            for token, count in seen.items():
                odds[token] += count * share
            left = DOUBT * share
        return {token: own + left / len(legal) for token, own in odds.items()}


def _endings(tokens: tuple[int, ...]) -> list[tuple[int, ...]]:
    """From the whole down to the empty one."""
    return [tokens[start:] for start in range(len(tokens) + 1)]


FEW = 256  # legal tokens. Among more, guessing is left to the drafter
TREE_SECONDS = 0.02  # of CPU time, after which a tree is left as it is
LEAST_LEGAL = 1e-3  # of a node's odds. Less may be only rounding


class Candidate(NamedTuple):
    cost: float  # minus the log-probability of its path
    path: tuple[int, ...]
    parent: int  # in the new tree


def constrain_tree(root: Matcher, habits: NgramPrior, offer: Offer) -> MaskedTree:
    tree, drafted = MaskedTree([], [], []), _guesses_by_path(offer)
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
        odds = _legal_part(drafted[best.path], mask)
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
    drafted: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
    paths: list[tuple[int, ...]] = [()]
    for token, parent, score in list(zip(*offer[:3], strict=True))[1:]:
        if score == -math.inf:  # and so are the rest
            break
        drafted[paths[parent]].setdefault(token, math.exp(min(score - offer.scores[parent], 0)))
        paths.append((*paths[parent], token))
    return drafted


def _legal_part(drafted: Mapping[int, float], mask: Mask) -> dict[int, float]:
    legal = {token: odds for token, odds in drafted.items() if mask[token // 8] >> token % 8 & 1}
    kept = max(1 - sum(odds for token, odds in drafted.items() if token not in legal), LEAST_LEGAL)
    return {token: min(odds / kept, 1) for token, odds in legal.items()}


def _members(mask: Mask) -> set[int]:
    places = (found.start() for found in re.finditer(rb"[^\0]", mask))
    return {8 * place + bit for place in places for bit in range(8) if mask[place] >> bit & 1}
