"""The residual stream between a decoder's layers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from eaglejax.models.layers import Branch, Hidden, RMSNorm, summed
from eaglejax.ops.add_norm import Norm, add_norm
from eaglejax.ops.matmul.streaming import Splits


class Residual(NamedTuple):
    """The residual stream, and the latest branch's output, which has yet to be added to it.

    As in vLLM, the addition waits for the next norm, so that one kernel can do both.
    """

    stream: Hidden
    branch: Branch | None = None

    def total(self) -> Hidden:
        return self.stream if self.branch is None else self.stream + summed(self.branch)

    def with_norm(self, norm: RMSNorm, dtype: DTypeLike) -> tuple[Hidden, Hidden]:
        """Return the total, and its norm as `dtype`."""
        if isinstance(self.branch, Splits):
            settings = Norm(norm.eps, norm.offset, jnp.dtype(dtype).name)
            return add_norm(self.stream, self.branch, norm.weight[...], settings)
        total = self.total()
        return total, norm(total, dtype)
