"""An attention layer's projections, norms and RoPE. The `attend` that it is given does the rest.

That is `PagedAttend` when decoding, and `attend_causally` for a differentiable pass with no cache.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from eaglejax.kvcache.paged import Attend, PagedAttend
from eaglejax.kvcache.specs import KVSpec
from eaglejax.mesh import MODEL
from eaglejax.models.config import LayerConfig
from eaglejax.models.layers import Branch, Input, Linear, OutDtype, RMSNorm, project_all
from eaglejax.models.rope import Rotation
from eaglejax.models.sharding import INPUTS, OUTPUTS, Split
from eaglejax.ops.attention.latent_forms import padded
from eaglejax.ops.attention.norm_rope import Heads, HeadSettings, NormRope
from eaglejax.ops.matmul.streaming_weight import is_streaming

Keys = Float[Array, "batch length kv_heads head_size"]
Values = Float[Array, "batch length kv_heads value_size"]


class Attention(nnx.Module):
    """Grouped-query attention. `memory` is the layer's KV pool, and is returned updated."""

    def __init__(
        self, config: LayerConfig, inputs: int, dtype: str, is_draft: bool, rngs: nnx.Rngs
    ) -> None:
        size, heads, kv_heads = config.head_size, config.heads, config.kv_heads
        has_keys = not config.shares_kv

        def projection(count: int, each: int = size) -> Linear:
            return Linear(inputs, count * each, rngs, config.qkv_bias, Split(OUTPUTS, count, each))

        self.config = config
        self.whole_spec = KVSpec(kv_heads, size, dtype, config.window, is_draft)
        self.q_proj = projection(heads, 2 * size if config.gates_output else size)
        self.k_proj = projection(kv_heads) if has_keys else None
        self.v_proj = projection(kv_heads) if has_keys and not config.keys_as_values else None
        self.o_proj = Linear(
            heads * size, config.hidden_size, rngs, config.output_bias, Split(INPUTS, heads, size)
        )
        self.q_norm = RMSNorm.of(config, size) if config.qk_norm else None
        self.k_norm = RMSNorm.of(config, size) if config.qk_norm and has_keys else None

    @property
    def kv_spec(self) -> KVSpec:
        """The spec of the KV that the layer attends to: on a mesh, of this device's part."""
        split = self.q_proj.split
        spec = replace(self.whole_spec, parts=split.parts if split else 1)
        return spec.share(self.q_proj.slices)

    def __call__(
        self, x: Input, rotate: Rotation, attend: Attend, memory: Any, dtype: OutDtype = None
    ) -> tuple[Branch, Any]:
        q, *kv = map(self._by_head, self._project(x))
        gates = None
        if self.config.gates_output:
            q, gates = q[..., 0::2, :], q[..., 1::2, :]
        spec, norm_rope = self.kv_spec, self._norm_rope(rotate)
        if not kv:
            attended, memory = attend(spec, memory, norm_rope.queries(q), None, None)
        else:  # where one projection makes both, the first and the last are the same
            k, v = self._own_heads(kv[0]), self._own_heads(kv[-1])
            if isinstance(attend, PagedAttend):
                attended, memory = attend.with_norm_rope(norm_rope, spec, memory, q, k, v)
            else:
                k, v = norm_rope.keys_and_values(k, v)
                attended, memory = attend(spec, memory, norm_rope.queries(q), k, v)
        if gates is not None:
            attended *= jax.nn.sigmoid(gates)
        return self.o_proj.as_branch(attended.reshape(*x.shape[:-1], -1), dtype), memory

    def kv_weights(self) -> list[Linear]:
        """The projections that a drafter needs in order to extend its KV."""
        return [layer for layer in (self.k_proj, self.v_proj) if layer is not None]

    def _project(self, x: Input) -> list[Array]:
        """Project to q, k and v. A drafter's q is separate, so that XLA can drop it if unused.

        Hopper's packed matrices stay together: a kernel at every draft level would cost more.
        """
        kv = self.kv_weights()
        if self.whole_spec.is_draft and kv and not is_streaming(self.q_proj.weight[...]):
            return [*project_all(x, self.q_proj), *project_all(x, *kv)]
        return project_all(x, self.q_proj, *kv)

    def keys_and_values(self, k: Array, v: Array, rotate: Rotation) -> tuple[Heads, Heads]:
        """Split the outputs of `k_proj` and `v_proj` into heads, and apply norms and RoPE."""
        k, v = (self._own_heads(self._by_head(x)) for x in (k, v))
        return self._norm_rope(rotate).keys_and_values(k, v)

    def _by_head(self, projected: Float[Array, "*tokens width"]) -> Heads:
        return projected.reshape(*projected.shape[:-1], -1, self.config.head_size)

    def _norm_rope(self, rotate: Rotation) -> NormRope:
        config, norms = self.config, (self.q_norm, self.k_norm)
        # Every `attend` scales by head_size ** -0.5, so the queries make up the difference.
        gain = None if config.score_scale is None else config.score_scale * config.head_size**0.5
        settings = HeadSettings(config.norm_eps, config.norm_offset, gain, config.value_norm)
        q_weight, k_weight = (None if norm is None else norm.weight[...] for norm in norms)
        return NormRope(rotate.cos, rotate.sin, q_weight, k_weight, settings)

    def _own_heads(self, x: Heads) -> Heads:
        """Where KV heads do not divide, a device computes all and keeps those its queries read."""
        if self.k_proj is None or self.k_proj.slices == self.q_proj.slices:
            return x
        own = self.kv_spec.kv_heads
        copies = own * self.q_proj.slices // x.shape[-2]
        return x[..., (own * jax.lax.axis_index(MODEL) + jnp.arange(own)) // copies, :]


def causal_mask(length: int, window: int | None) -> Bool[Array, "length length"]:
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    return (distance >= 0) & (distance < (window or length))


def attend_causally(
    spec: KVSpec,
    memory: tuple[Keys, Values] | None,
    q: Float[Array, "batch length heads head_size"],
    k: Keys | None,
    v: Values | None,
) -> tuple[Float[Array, "batch length heads value_size"], tuple[Keys, Values]]:
    """Attend with no cache. The memory is the keys and values, for any layer that shares them."""
    if k is not None and v is not None:
        memory = k, v
    assert memory is not None
    mask = causal_mask(q.shape[1], spec.window)
    # For float16, JAX asks for a matmul that only a GPU has.
    dtype = jnp.float32 if q.dtype == jnp.float16 else q.dtype
    # JAX wants one width for all three. Zeros change neither a score nor a result.
    head_size, value_size = q.shape[-1], memory[1].shape[-1]
    operands = (padded(x.astype(dtype), max(head_size, value_size)) for x in (q, *memory))
    attend = partial(jax.nn.dot_product_attention, mask=mask[None, None], scale=head_size**-0.5)
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        attended = attend(*operands)
    return attended[..., :value_size].astype(q.dtype), memory
