"""How the streaming matmul is divided among a Hopper GPU's programs."""

import math
from dataclasses import dataclass

from eaglejax.ops.matmul.streaming_weight import TILE, Format

NARROW_TOKENS, WIDE_ROWS = 64, 256  # the most tokens of a program, in each kernel
NARROW_MULTIPLE, WIDE_MULTIPLE = 8, 32  # wgmma's unit, and what the wide kernel stores at once
WIDE_TILES = 2  # of a program
WIDE_STAGES = 3  # blocks of `x`. Four would not fit beside 12-bit weights
PROGRAMS = 384  # about three to each multiprocessor of an H100
WIDE_PROGRAMS = 128  # about one to each
SPLITS, LEAST_STEPS = (1, 2, 3, 4, 6), 4  # of the inputs; and the steps that a split should have


@dataclass(frozen=True)
class Tiling:
    """The sizes of one matmul's programs."""

    tiles: range  # of the packed matrices, those to multiply by
    rows: int  # tokens of a program
    stages: int  # copies in shared memory: one in use, the others on their way
    splits: int  # of the inputs

    @classmethod
    def choose(cls, tokens: int, format: Format, tiles: range) -> "Tiling":
        """Choose the sizes. Up to 256 tokens, only the matrix sets the order of the sums."""
        steps = format.steps
        even = [k for k in SPLITS if steps % k == 0 and (k == 1 or steps // k >= LEAST_STEPS)]
        splits = min(even, key=lambda k: abs(len(tiles) * k - PROGRAMS))
        if tokens <= NARROW_TOKENS:
            stages = 3 if tokens <= 8 and format.codes != "12bit" else 2
            return cls(tiles, _round_up(tokens, NARROW_MULTIPLE), stages, splits)
        blocks = math.ceil(tokens / WIDE_ROWS)
        if blocks > 1:  # each split writes its own float32 results, so only fill the GPU
            programs = blocks * len(tiles) // WIDE_TILES
            splits = next((k for k in even if k * programs >= WIDE_PROGRAMS), even[-1])
        return cls(tiles, _round_up(math.ceil(tokens / blocks), WIDE_MULTIPLE), WIDE_STAGES, splits)

    @property
    def outputs(self) -> slice:
        return slice(self.tiles.start * TILE, self.tiles.stop * TILE)

    def padded(self, tokens: int) -> int:
        return _round_up(tokens, self.rows)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
