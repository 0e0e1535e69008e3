"""A block head's layer, and the parts with which its successors tie each draft to the last."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from eaglejax.kvcache.paged import Attend
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.config import LayerConfig
from eaglejax.models.decoder import DecoderLayer, rotations
from eaglejax.models.layers import Hidden, Linear, token_table
from eaglejax.models.sharding import over_pools


class Convolutions(nnx.Module):
    """DFlash 2 mixes each row with those before it, on the way into a branch and on the way out.

    A row's taps are fixed ones for each channel, plus its own for each group of channels.
    """

    def __init__(self, hidden: int, block: int, taps: int, group: int, rngs: nnx.Rngs) -> None:
        self.block, self.taps, self.group = block, taps, group
        self.base_kernel = nnx.Param(jnp.zeros((2, taps, hidden), jnp.float32).at[:, 0].set(1))
        self.kernel_projection = Linear(hidden, 2 * taps * hidden // group, rngs)

    def __call__(self, x: Hidden) -> tuple[Hidden, Callable[[Hidden], Hidden]]:
        """The branch's input, and what to do to its output."""
        own = self.kernel_projection(x, jnp.float32)
        own = own.reshape(-1, self.block, 2, self.taps, x.shape[-1] // self.group)
        kernels = jnp.repeat(own, self.group, axis=-1) + self.base_kernel[...]
        return _convolve(kernels[:, :, 0], x), partial(_convolve, kernels[:, :, 1])


def _convolve(kernel: Float[Array, "blocks rows taps hidden"], x: Hidden) -> Hidden:
    _, rows, taps, hidden = kernel.shape
    padded = jnp.pad(x.reshape(-1, rows, hidden), ((0, 0), (taps, 0), (0, 0)))
    earlier = jnp.stack([padded[:, taps - back :][:, :rows] for back in range(taps)], axis=2)
    return (kernel * earlier).sum(2).reshape(x.shape).astype(x.dtype)


class BlockLayer(DecoderLayer):
    def __init__(
        self, config: LayerConfig, block: int, taps: int, group: int, dtype: str, rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, dtype, True, rngs)
        convolutions = partial(Convolutions, config.hidden_size, block, taps, group, rngs)
        self.attention_conv = convolutions() if taps else None
        self.mlp_conv = convolutions() if taps else None

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        return (self.self_attn.kv_spec,)

    @over_pools
    def run(
        self, x: Hidden, positions: Int32[Array, "*tokens"], attend: Attend, memories: Sequence[Any]
    ) -> tuple[Hidden, list[Any]]:
        (rotate,), (memory,) = rotations([self.config], positions), memories
        inputs, finish = _entering(self.attention_conv, self.input_layernorm(x, self.dtype))
        attended, memory = self.self_attn(inputs, rotate, attend, memory, x.dtype)
        x += finish(attended)
        inputs, finish = _entering(self.mlp_conv, self.post_attention_layernorm(x, self.dtype))
        return x + finish(self.mlp(inputs, x.dtype)), [memory]


def _entering(conv: Convolutions | None, x: Hidden) -> tuple[Hidden, Callable[[Hidden], Hidden]]:
    return (x, lambda output: output) if conv is None else conv(x)


class MarkovBias(nnx.Module):
    """DSpark adds to a draft's logits a low-rank table's row for the token before it."""

    def __init__(self, vocab: int, draft_vocab: int, rank: int, rngs: nnx.Rngs) -> None:
        self.markov_w1 = token_table(rank, vocab, rngs)
        self.markov_w2 = token_table(rank, draft_vocab, rngs)


class Selector(nnx.Module):
    """DFlash 2 rates a row's best few tokens again, by how each would follow the token before."""

    def __init__(self, vocab: int, hidden: int, rank: int, rngs: nnx.Rngs) -> None:
        self.predecessor_codebook = token_table(rank, vocab, rngs)
        self.successor_codebook = token_table(rank, vocab, rngs)
        self.hidden_projection = Linear(hidden, rank, rngs)

    def __call__(
        self,
        projected: Float[Array, "rows rank"],
        previous: Int32[Array, "rows"],
        candidates: Int32[Array, "rows candidates"],
    ) -> Float[Array, "rows candidates"]:
        """`projected` is the `hidden_projection` of each row's state."""
        wanted = self.predecessor_codebook.rows(previous, "float32") * projected
        return (wanted[:, None] * self.successor_codebook.rows(candidates, "float32")).sum(-1)
