"""What a program of the streaming matmul does: some jobs, one after another.

A *job* multiplies one block of rows by one tile, or in the wide kernel by two, over one split of
the inputs. A program keeps fetching across the end of a job, so that short jobs do not wait.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

Index = Any  # an int, or an int32 scalar in a kernel
# Takes some columns of a tile's sums, the first one's row in the block, and shared memory for them.
Write = Callable[[Float32[Array, "64 rows"], int, Any], None]


class Job(NamedTuple):
    tile: Index
    first_row: Index
    first_step: Index


class Jobs(NamedTuple):
    """One program's jobs."""

    length: Index
    steps: int  # of each
    nth: Callable[[Index], Job]
    writer: Callable[[Index, Index], Write]  # for the nth job, and for its first or second tile

    @property
    def all_steps(self) -> Index:
        return self.length * self.steps

    def at_step(self, index: Index) -> Job:
        """Locate a step, counted across all jobs. The result's `first_step` is that step."""
        job = self.nth(lax.div(index, self.steps))
        return job._replace(first_step=job.first_step + lax.rem(index, self.steps))


def transpose_into(result: Any, sums: Float32[Array, "64 rows"]) -> None:
    """Store sums in shared memory, with a row for each token."""
    result.T[...] = plgpu.layout_cast(sums, plgpu.Layout.WGMMA_TRANSPOSED)
