"""DFlash and its descendants, DSpark and DFlash 2: heads that draft a whole block in one pass.

The block is the sequence's last token, its *anchor*, followed by mask tokens. It attends to itself,
and to a *context* whose keys and values are projected straight from the target's hidden states.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.draft.vocabulary import blank_offsets, target_ids
from eaglejax.kvcache.paged import Attend, KVWriter
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.config import LayerConfig
from eaglejax.models.decoder import DecoderLayer, rotations
from eaglejax.models.layers import Branch, Hidden, Linear, RMSNorm, project_all, summed, token_table
from eaglejax.models.residual import Residual
from eaglejax.models.sharding import over_pools
from eaglejax.models.target import Target


@dataclass(frozen=True)
class BlockConfig:
    """The architecture of a block head. A block has a row for each of its tokens."""

    is_parallel: ClassVar = True

    layers: tuple[LayerConfig, ...]
    causal: tuple[bool, ...]  # for each layer: a row sees no later row of its block
    aux_layers: tuple[int, ...]
    target_hidden_size: int
    vocab_size: int
    draft_vocab_size: int
    block_size: int
    mask_token_id: int
    shifted: bool = False  # the anchor's row makes the first draft; otherwise it makes none
    fixed_window: bool = False  # a window ends before the anchor, and does not follow each row
    own_embedding: bool = False
    own_output: bool = False
    markov_rank: int = 0
    conv_kernel_size: int = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    dtype: str = "float32"

    @property
    def hidden_size(self) -> int:
        return self.layers[0].hidden_size

    @property
    def method(self) -> str:
        return "dspark" if self.markov_rank else "dflash"

    @property
    def title(self) -> str:
        if self.selector_rank or self.conv_kernel_size:
            return "DFlash 2"
        return "DSpark" if self.markov_rank else "DFlash"

    @property
    def first_row(self) -> int:
        """The row that makes the first draft."""
        return 0 if self.shifted else 1

    @property
    def longest_draft(self) -> int:
        return self.block_size - self.first_row

    @property
    def window_ends(self) -> Int32[np.ndarray, "block"]:
        """The position from which each row's sliding window counts back, with the anchor at 0."""
        rows = np.arange(self.block_size, dtype=np.int32)
        return np.full_like(rows, -1) if self.fixed_window else rows

    def mask(self, layer: int) -> Bool[np.ndarray, "block block"]:
        """Return a layer's attention mask within the block: whether row i sees row j."""
        rows, window = np.arange(self.block_size), self.layers[layer].window
        behind = rows[:, None] - rows
        reach = self.block_size if window is None or self.fixed_window else window
        return (abs(behind) < reach) & ((behind >= 0) | (not self.causal[layer]))


class BlockHead(nnx.Module):
    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        hidden, vocab, drafted = config.hidden_size, config.vocab_size, config.draft_vocab_size
        taps, group = config.conv_kernel_size, config.conv_group_size
        self.embed_tokens = token_table(hidden, vocab, rngs) if config.own_embedding else None
        self.fc = Linear(len(config.aux_layers) * config.target_hidden_size, hidden, rngs)
        self.hidden_norm = RMSNorm.of(config.layers[0])
        self.layers = nnx.List(
            BlockLayer(layer, config.block_size, taps, group, config.dtype, rngs)
            for layer in config.layers
        )
        self.norm = RMSNorm.of(config.layers[0])
        self.lm_head = token_table(hidden, drafted, rngs) if config.own_output else None
        self.d2t = blank_offsets(drafted, vocab)
        rank = config.markov_rank
        self.markov_head = MarkovBias(vocab, drafted, rank, rngs) if rank else None
        rank = config.selector_rank
        self.candidate_selector = Selector(vocab, hidden, rank, rngs) if rank else None

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        return tuple(layer.self_attn.kv_spec for layer in self.layers)

    @property
    def target_ids(self) -> Int32[Array, "draft_vocab"]:
        return target_ids(self.config.draft_vocab_size, self.d2t)

    @over_pools
    def remember(
        self,
        features: Float[Array, "*tokens features"],
        positions: Int32[Array, "*tokens"],
        writer: KVWriter,
        memories: Sequence[Any],
    ) -> tuple[tuple[()], list[Any]]:
        """Write the context's KV. All layers project the same state, so it takes one matmul."""
        context = self.hidden_norm(self.fc(features, jnp.float32), self.config.dtype)
        projected_kv = iter(project_all(context, *self._context_projections()))
        rotates, updated = rotations(self.config.layers, positions), []
        for layer, rotate, memory in zip(self.layers, rotates, memories, strict=True):
            k, v = layer.self_attn.keys_and_values(next(projected_kv), next(projected_kv), rotate)
            updated.append(writer.keep(layer.self_attn.kv_spec, memory, k, v))
        return (), updated

    def embed(self, target: Target, token_ids: Int32[Array, "*tokens"]) -> Hidden:
        """Embed tokens in float32, the dtype of the target's residual stream."""
        table = target.embed_tokens if self.embed_tokens is None else self.embed_tokens
        return table.rows(token_ids, "float32") * self.config.embedding_scale

    def run(
        self,
        x: Hidden,
        positions: Int32[Array, "*tokens"],
        attends: Sequence[Attend],
        memories: Sequence[Any],
    ) -> tuple[Hidden, list[Any]]:
        """Run on whole blocks, laid end to end. Each layer has an `attend` with its own mask."""
        updated = []
        for layer, attend, memory in zip(self.layers, attends, memories, strict=True):
            x, (memory,) = layer.run(x, positions, attend, [memory])
            updated.append(memory)
        return self.norm(x, self.config.dtype), updated

    def output_layer(self, target: Target) -> Linear:
        return target.output_layer if self.lm_head is None else self.lm_head

    def read_out(self, target: Target, state: Hidden) -> tuple[Linear, Hidden]:
        """Return the output layer and its input. Even a borrowed layer gets the head's soft cap."""
        layer = jax.tree.map(lambda weight: weight, self.output_layer(target))
        layer.logit_cap = self.config.logit_cap
        return layer, state * self.config.logit_scale

    def extend_weights(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (), (self.fc, *self._context_projections())

    def _context_projections(self) -> list[Any]:
        return [p for each in self.layers for p in (each.self_attn.k_proj, each.self_attn.v_proj)]


class Convolutions(nnx.Module):
    """DFlash 2's causal convolutions over a block, before and after an attention or MLP branch.

    A token's taps are fixed ones for each channel, plus its own for each group of channels.
    """

    def __init__(self, hidden: int, block: int, taps: int, group: int, rngs: nnx.Rngs) -> None:
        self.block, self.taps, self.group = block, taps, group
        self.base_kernel = nnx.Param(jnp.zeros((2, taps, hidden), jnp.float32).at[:, 0].set(1))
        self.kernel_projection = Linear(hidden, 2 * taps * hidden // group, rngs)

    def __call__(self, x: Hidden) -> tuple[Hidden, Callable[[Hidden], Hidden]]:
        """Return the branch's input, and the function to apply to its output."""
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
        inputs, finish = _around_branch(self.attention_conv, self.input_layernorm(x, self.dtype))
        attended, memory = self.self_attn(inputs, rotate, attend, memory, x.dtype)
        x, normed = Residual(x, finish(attended)).with_norm(
            self.post_attention_layernorm, self.dtype
        )
        inputs, finish = _around_branch(self.mlp_conv, normed)
        return Residual(x, finish(self.mlp(inputs, x.dtype))).total(), [memory]


def _around_branch(
    conv: Convolutions | None, x: Hidden
) -> tuple[Hidden, Callable[[Branch], Branch]]:
    if conv is None:
        return x, lambda output: output
    inputs, convolve = conv(x)
    return inputs, lambda output: convolve(summed(output))


class MarkovBias(nnx.Module):
    """DSpark's low-rank bigram table: the previous token's row is added to a draft's logits."""

    def __init__(self, vocab: int, draft_vocab: int, rank: int, rngs: nnx.Rngs) -> None:
        self.markov_w1 = token_table(rank, vocab, rngs)
        self.markov_w2 = token_table(rank, draft_vocab, rngs)


class Selector(nnx.Module):
    """DFlash 2's rescoring of a position's best few tokens, by how each follows the one before."""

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
        """Return what to add to each logit. `projected` is the states' `hidden_projection`."""
        wanted = self.predecessor_codebook.rows(previous, "float32") * projected
        return (wanted[:, None] * self.successor_codebook.rows(candidates, "float32")).sum(-1)
