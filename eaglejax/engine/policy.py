"""Adaptive speculation: choosing each step's tree, or none, by measured tokens per second."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from eaglejax.config import TreeShape

MEMORY = 0.99  # the share of its weight that an observed round keeps from step to step
LEAST_MEMORY = 3  # rounds, so that one lucky round does not overturn all that went before
PROBE_SHARE = 0.005  # of the time, what may be lost to trying any one worse tree again
MIN_PROBE_GAP, MAX_PROBE_GAP = 8, 1000  # steps
TIMINGS = 7


@dataclass
class Acceptance:
    """One tree's acceptance length, as tokens over rounds. It hardly depends on the batch."""

    tokens: float = 0.0
    rounds: float = 0.0


@dataclass
class Cost:
    """One tree's seconds per sequence and step, at about one batch size."""

    timings: deque[float] = field(default_factory=lambda: deque(maxlen=TIMINGS))
    seconds: float = math.nan  # their median, which a stall does not move
    idle_steps: int = 0


class SpeculationPolicy:
    """Picks the fastest tree, and retries the others: the slower one is, the less often."""

    def __init__(self, trees: Sequence[TreeShape]) -> None:
        """`trees` go from small to large."""
        self._trees = list(trees)
        self._acceptance = {tree: Acceptance() for tree in trees}
        self._costs: dict[int, dict[TreeShape, Cost]] = defaultdict(
            lambda: {tree: Cost() for tree in trees}
        )

    def choose(self, batch: int, measurable: bool) -> TreeShape:
        """Choose a step's tree. Only a `measurable` step, one with no prefill, retries another."""
        costs = self._costs_at(batch)
        speeds = {
            tree: self._acceptance[tree].tokens / self._acceptance[tree].rounds / cost.seconds
            for tree, cost in costs.items()
            if cost.timings
        }
        if not speeds:  # large trees suit small batches, so a crowd starts from the smallest
            return self._trees[-1 if batch == 1 else 0]
        best = max(speeds, key=speeds.__getitem__)
        if not measurable:
            return best

        def is_due(tree: TreeShape) -> bool:
            if tree not in speeds:
                return True
            lost_steps = (
                costs[tree].seconds / costs[best].seconds * (1 - speeds[tree] / speeds[best])
            )
            gap = min(max(lost_steps / PROBE_SHARE, MIN_PROBE_GAP), MAX_PROBE_GAP)
            return costs[tree].idle_steps >= gap

        chosen = next(filter(is_due, self._alternatives(best)), best)
        for tree, cost in costs.items():
            cost.idle_steps = 0 if tree == chosen else cost.idle_steps + 1
        return chosen

    def observe(self, tree: TreeShape, batch: int, tokens: int, seconds: float) -> None:
        """Record that a step of `batch` decoding sequences emitted `tokens` in `seconds`."""
        for seen in self._acceptance.values():
            if seen.rounds > LEAST_MEMORY:  # an old estimate fades, but never to nothing
                seen.tokens, seen.rounds = seen.tokens * MEMORY, seen.rounds * MEMORY
        self._acceptance[tree].tokens += tokens
        self._acceptance[tree].rounds += batch
        cost = self._costs_at(batch)[tree]
        cost.timings.append(seconds / batch)
        cost.seconds = statistics.median_low(cost.timings)

    def _costs_at(self, batch: int) -> dict[TreeShape, Cost]:
        return self._costs[round(2 * math.log2(max(batch, 1)))]

    def _alternatives(self, best: TreeShape) -> list[TreeShape]:
        """Return the next sizes down and up, and the smallest, which is usually no tree."""
        place = self._trees.index(best)
        near = [self._trees[0], *self._trees[max(place - 1, 0) : place + 2]]
        return [tree for tree in near if tree != best]
