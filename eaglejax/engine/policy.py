"""Choosing each step's tree, down to none, by the tokens a second that each is seen to give."""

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
class Yield:
    """Tokens a round for one tree. It hardly depends on the batch."""

    tokens: float = 0.0
    rounds: float = 0.0


@dataclass
class Cost:
    """Seconds a sequence for one tree, at about one batch size."""

    timings: deque[float] = field(default_factory=lambda: deque(maxlen=TIMINGS))
    seconds: float = math.nan  # their median, which a stall does not move
    idle_steps: int = 0


class SpeculationPolicy:
    """Takes the best tree, and tries its rivals again as often as their shortfall allows."""

    def __init__(self, trees: Sequence[TreeShape]) -> None:
        """`trees` go from small to large."""
        self._trees = list(trees)
        self._yields = {tree: Yield() for tree in trees}
        self._costs: dict[int, dict[TreeShape, Cost]] = defaultdict(
            lambda: {tree: Cost() for tree in trees}
        )

    def choose(self, batch: int, measurable: bool) -> TreeShape:
        """Only a `measurable` step, one with no prompt in it, is spent on an experiment."""
        costs = self._costs_at(batch)
        speeds = {
            tree: self._yields[tree].tokens / self._yields[tree].rounds / cost.seconds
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

        chosen = next(filter(is_due, self._rivals(best)), best)
        for tree, cost in costs.items():
            cost.idle_steps = 0 if tree == chosen else cost.idle_steps + 1
        return chosen

    def observe(self, tree: TreeShape, batch: int, tokens: int, seconds: float) -> None:
        """A step of `batch` decoding sequences emitted `tokens`."""
        for seen in self._yields.values():
            if seen.rounds > LEAST_MEMORY:  # an old estimate fades, but never to nothing
                seen.tokens, seen.rounds = seen.tokens * MEMORY, seen.rounds * MEMORY
        self._yields[tree].tokens += tokens
        self._yields[tree].rounds += batch
        cost = self._costs_at(batch)[tree]
        cost.timings.append(seconds / batch)
        cost.seconds = statistics.median_low(cost.timings)

    def _costs_at(self, batch: int) -> dict[TreeShape, Cost]:
        return self._costs[round(2 * math.log2(max(batch, 1)))]

    def _rivals(self, best: TreeShape) -> list[TreeShape]:
        """The next sizes down and up; and the smallest, so that nothing stays worse than that."""
        place = self._trees.index(best)
        near = [self._trees[0], *self._trees[max(place - 1, 0) : place + 2]]
        return [tree for tree in near if tree != best]
