"""What tends to come next where a grammar leaves few tokens, judged from the answer so far.

Such places are mostly punctuation and spacing. They are seldom forced, since `"` and `":` are both
legal, and a drafter that has not seen the forced tokens before them has nothing to offer.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

DOUBT = 0.3  # as a count: a context leaves this much to the next shorter one
CONTEXT = 2  # tokens

# An answer in JSON starts with the habits of these, each token of which counts for a little.
_SAMPLE = {"a": "b", "c": 1, "d": ["e", "f"], "g": {"h": "i"}, "j": "k"}
USUAL_JSON, USUAL_WEIGHT = (json.dumps(_SAMPLE), json.dumps(_SAMPLE, indent=2)), 0.3


class Habits:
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
