"""Dividing one memory budget between the full table, each window, and recurrent states."""

from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from eaglejax.config import TreeShape
from eaglejax.kvcache.sizes import PoolSizes, window_slots

# When memory is short, sliding pools are sized as if no sequence were longer than this many
# windows. Sized for the longest context, they would let few short requests run at once.
PLANNED_WINDOWS = 8
SPARE_SNAPSHOTS = 8  # beside a prefix cache's two for each sequence: its prompt and its answer


def state_slots(affordable: int, sequences: int, prefix_caching: bool) -> tuple[int, int]:
    """How many sequences and snapshots get a state. If short, snapshots keep a third."""
    wanted = 2 * sequences * prefix_caching + SPARE_SNAPSHOTS
    slots = max(affordable, 2)
    snapshots = min(max(slots - sequences, -(-slots // 3)), wanted)
    return min(sequences, slots - snapshots), snapshots


@dataclass(frozen=True)
class Demand:
    """What the engine could use, and what that costs."""

    token_bytes: Mapping[int | None, int]  # of all layers with each window, on each device
    page_size: int
    sequences: int
    context: int
    step_tokens: int
    largest: TreeShape

    def affordable(self, budget: int, most: int) -> int:
        """Pages of the full table, up to `most`, that leave the sliding pools their share."""
        return bisect(range(1, most + 1), budget, key=self.cost)

    def sizes(self, pages: int, budget: int) -> PoolSizes:
        """With the full table settled, the sliding pools take what they can use of the rest."""
        extent = bisect(range(1, pages + 1), budget, key=partial(self.cost, pages))
        return self._sizes(pages, extent)

    def cost(self, pages: int, extent: int = 0) -> int:
        sizes = self._sizes(pages, extent)
        return self.page_size * sum(sizes.pages_of(w) * n for w, n in self.token_bytes.items())

    def _sizes(self, pages: int, extent: int) -> PoolSizes:
        """Each sliding pool has its share of `pages`, or `extent` pages if that is more."""

        def sliding_pages(window: int) -> int:
            share = pages * window // min(self.context, PLANNED_WINDOWS * window)
            least, most = self._needed(window, 1), self._needed(window, self.sequences)
            return min(max(share, extent, least), most)

        windows = (window for window in self.token_bytes if window is not None)
        return PoolSizes.of(self.page_size, pages, ((w, sliding_pages(w)) for w in windows))

    def _needed(self, window: int, sequences: int) -> int:
        """A window, the round in flight and the next one for each; and a chunk of some prompt."""
        slots = window_slots(window) + self.largest.size + self.largest.lookahead
        each = -(-slots // self.page_size) + 1  # a window need not start where a page does
        chunk = min(self.step_tokens, sequences * window // 2)
        return sequences * each + chunk // self.page_size
