"""How the streaming matmul is divided among a Hopper GPU's programs."""

import math
from dataclasses import dataclass, replace

from eaglejax.ops.matmul.streaming_weight import RUN, STEP, TILE, Format

NARROW_TOKENS, WIDE_ROWS = 64, 256  # the most tokens of a program, in each kernel
NARROW_MULTIPLE, WIDE_MULTIPLE = 8, 32  # wgmma's unit, and what the wide kernel stores at once
WIDE_TILES = 2  # of a program
WIDE_STAGES = 3  # blocks of `x`. Four would not fit beside 12-bit weights
WIDE_WEIGHT_STAGES = 2  # steps, for each of its tiles
PROGRAMS = 384  # about three to each multiprocessor of an H100
WIDE_PROGRAMS = 128  # about one to each
SPLITS, LEAST_STEPS = (1, 2, 3, 4, 6), 4  # of the inputs; and the steps that a split should have
MULTIPROCESSORS, SHARED_BYTES = 132, 225 * 1024  # an H100's, and what programs may fill of each
NARROW_BLOCKS, WIDE_BLOCKS = (8, 16, 32), (64, 128, 256)  # rows of an expert's block
BFLOAT16 = "bfloat16"  # in place of a format's codes: a stack that is read as it is stored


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


def block_rows(tokens: int, chosen: int, experts: int) -> int:
    """Choose the rows of an expert's block.

    Twice an even share lets most experts be read once. In a long prompt, where arithmetic is the
    limit, an expert has several blocks, so that less of the last is padding.
    """
    share = tokens * chosen / experts
    wanted = min(tokens, max(2 * share, NARROW_BLOCKS[1]))
    *usual, longest = *NARROW_BLOCKS, *WIDE_BLOCKS
    return longest if share >= 2 * longest else next((n for n in usual if n >= wanted), usual[-1])


@dataclass(frozen=True)
class GroupedTiling:
    """The sizes of one grouped matmul's programs. They must all be resident at once."""

    tiles: int  # of an expert
    rows: int  # of a block
    stages: int
    programs: int
    splits: int = 1

    @classmethod
    def choose(cls, rows: int, format: Format, tiles: int) -> "GroupedTiling":
        """Fill shared memory: with up to three narrow programs, and then with stages."""
        weights = 2 * TILE * STEP if format.codes == BFLOAT16 else format.step_bytes
        if rows in WIDE_BLOCKS:
            fixed = WIDE_TILES * (WIDE_WEIGHT_STAGES * weights + 4 * WIDE_MULTIPLE * TILE)
            stages = (SHARED_BYTES - fixed) // (2 * rows * RUN)
            return cls(tiles, rows, min(stages, 4), MULTIPROCESSORS)
        stage, fixed = weights + 2 * rows * STEP, 4 * rows * TILE + 1024  # CUDA keeps 1 KiB
        resident = min(SHARED_BYTES // (2 * stage + fixed), 3)
        stages = (SHARED_BYTES // resident - fixed) // stage
        return cls(tiles, rows, min(stages, 4), resident * MULTIPROCESSORS)

    @property
    def is_wide(self) -> bool:
        return self.rows in WIDE_BLOCKS

    def split_for(self, blocks: int, format: Format) -> "GroupedTiling":
        """Split the inputs, if a single token's `blocks` would leave multiprocessors idle."""
        if self.rows > NARROW_BLOCKS[0]:
            return self
        even = [k for k in SPLITS if format.steps % k == 0]
        enough = (k for k in even if k * blocks * self.tiles >= MULTIPROCESSORS)
        return replace(self, splits=next(enough, even[-1]))


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
