"""A flat token axis on which each sequence owns a run of rows."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, Shaped


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ragged:
    """Runs packed from the start of the axis; the rows after the last run are padding."""

    starts: Int32[Array, "sequences+1"]
    sequence: Int32[Array, "tokens"]  # who owns each row
    offset: Int32[Array, "tokens"]  # the row's place in its run
    live: Bool[Array, "tokens"]

    @classmethod
    def pack(cls, counts: Int32[Array, "sequences"], tokens: int) -> "Ragged":
        ends = jnp.cumsum(counts)
        starts = jnp.pad(ends, (1, 0))
        rows = jnp.arange(tokens)
        live = rows < ends[-1]
        sequence = jnp.where(live, (rows[:, None] >= ends).sum(-1), 0)
        return cls(starts, sequence, jnp.where(live, rows - starts[sequence], 0), live)

    @property
    def counts(self) -> Int32[Array, "sequences"]:
        return jnp.diff(self.starts)

    def gather(self, padded: Shaped[Array, "sequences run *rest"]) -> Shaped[Array, "tokens *rest"]:
        return padded[self.sequence, self.offset]

    def zero_padding(self, rows: Shaped[Array, "tokens width"]) -> Shaped[Array, "tokens width"]:
        """Rows of zeros stay zero from layer to layer, and the CPU product skips them."""
        return jnp.where(self.live[:, None], rows, 0)
