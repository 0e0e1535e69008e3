"""Regrowing a draft tree under a grammar, best first, with a token mask for each node.

Forbidden draft tokens are dropped, and their probability goes to their siblings. Where few tokens
are legal, they share the probability that the drafter left over. So a forced token is certain, and
is as good a draft as its parent, whether or not the drafter proposed it.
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
from eaglejax.grammar.messages import Mask, MaskedTree, TreeRequest

BACKOFF_COUNT = 0.3  # the pseudo-count that a context leaves to the next shorter one
CONTEXT = 2  # tokens

# For JSON, the prior starts from these two texts, with a small weight for each token.
_SAMPLE = {"a": "b", "c": 1, "d": ["e", "f"], "g": {"h": "i"}, "j": "k"}
JSON_EXAMPLES, EXAMPLE_WEIGHT = (json.dumps(_SAMPLE), json.dumps(_SAMPLE, indent=2)), 0.3

FEW_LEGAL = 256  # with more legal tokens than this, only the drafter proposes
TREE_SECONDS = 0.02  # of CPU time, after which a tree is left as it is
LEAST_LEGAL = 1e-3  # a floor on the probability of a node's legal children, against rounding


class NgramPrior:
    """Ranks the legal tokens where there are few, by n-gram counts from the output so far.

    Such places are mostly punctuation and spacing. They are seldom forced, since `"` and `":` are
    both legal, and a drafter that has not seen the forced tokens before them has nothing to offer.
    On a development set, this prior raised the acceptance length from 2.6 to 3.3.
    """

    def __init__(self, examples: Iterable[Sequence[int]] = ()) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        self._recent: tuple[int, ...] = ()
        for tokens in examples:
            self.learn(tokens, EXAMPLE_WEIGHT)
            self._recent = ()

    def learn(self, tokens: Sequence[int], weight: float = 1) -> None:
        for token in tokens:
            for context in _suffixes(self._recent):
                self._after[context][token] = self._after[context].get(token, 0) + weight
            self._recent = (*self._recent, token)[-CONTEXT:]

    def probs(self, drafts: tuple[int, ...], legal: Set[int]) -> dict[int, float]:
        """Return each legal token's probability after these drafts. They sum to 1."""
        probs, left = dict.fromkeys(legal, 0.0), 1.0
        for context in _suffixes((*self._recent, *drafts)[-CONTEXT:]):
            counts = self._after.get(context, {})
            matched = {token: counts[token] for token in counts.keys() & legal}
            share = left / (sum(matched.values()) + BACKOFF_COUNT)
            for token, count in matched.items():
                probs[token] += count * share
            left = BACKOFF_COUNT * share
        return {token: own + left / len(legal) for token, own in probs.items()}


def _suffixes(tokens: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return every suffix, from the longest down to the empty one."""
    return [tokens[start:] for start in range(len(tokens) + 1)]


class Candidate(NamedTuple):
    cost: float  # minus the log-probability of its path
    path: tuple[int, ...]
    parent: int  # in the new tree


def constrain_tree(root: Matcher, prior: NgramPrior, offer: TreeRequest) -> MaskedTree:
    """Return the likeliest legal tree. `root` is the grammar's state after the output so far."""
    tree, drafted = MaskedTree([], [], []), _drafts_by_path(offer)
    matchers: list[Matcher] = []
    candidates, until = [Candidate(0.0, (), 0)], time.process_time() + TREE_SECONDS
    while candidates:
        best, node = heapq.heappop(candidates), len(matchers)
        try:
            matcher = matchers[best.parent].after(best.path[-1]) if node else root
            mask, count = matcher.allowed()
        except EaglejaxError:  # this matters only if the target takes this path
            if not node:
                raise
            continue
        matchers.append(matcher)
        tree.tokens.append(best.path[-1] if node else 0)
        tree.parents.append(best.parent)
        tree.masks.append(mask)
        if not (room := offer.size - len(matchers)) or time.process_time() > until:
            break
        probs = _legal_part(drafted[best.path], mask)
        if count <= FEW_LEGAL:
            left, shares = (
                max(1 - sum(probs.values()), 0),
                prior.probs(best.path, _allowed_tokens(mask)),
            )
            probs = {token: probs.get(token, 0) + left * share for token, share in shares.items()}
        for token in heapq.nlargest(room, probs, key=probs.__getitem__):
            cost = best.cost - math.log(probs[token]) if probs[token] else math.inf
            # Nothing follows an EOS, so it needs no node.
            if -cost > offer.floor and token not in root.alphabet.eos_ids:
                heapq.heappush(candidates, Candidate(cost, (*best.path, token), node))
    return tree


def _drafts_by_path(offer: TreeRequest) -> dict[tuple[int, ...], dict[int, float]]:
    """Map each path in the drafter's tree to its children's probabilities, given that path."""
    drafted: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
    paths: list[tuple[int, ...]] = [()]
    for token, parent, score in list(zip(*offer[:3], strict=True))[1:]:
        if score == -math.inf:  # and so are the rest
            break
        drafted[paths[parent]].setdefault(token, math.exp(min(score - offer.scores[parent], 0)))
        paths.append((*paths[parent], token))
    return drafted


def _legal_part(drafted: Mapping[int, float], mask: Mask) -> dict[int, float]:
    """Drop the drafts that the mask forbids, and renormalise the rest."""
    legal = {token: prob for token, prob in drafted.items() if mask[token // 8] >> token % 8 & 1}
    forbidden = sum(prob for token, prob in drafted.items() if token not in legal)
    return {token: min(prob / max(1 - forbidden, LEAST_LEGAL), 1) for token, prob in legal.items()}


def _allowed_tokens(mask: Mask) -> set[int]:
    places = (found.start() for found in re.finditer(rb"[^\0]", mask))
    return {8 * place + bit for place in places for bit in range(8) if mask[place] >> bit & 1}
