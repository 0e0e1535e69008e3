"""Multi-head latent attention (MLA), in its absorbed form.

A token keeps one vector for all heads: its normed latent c, then its rotated key r. `kv_b_proj`
would expand c into each head's keys (by Wk) and values (by Wv). Instead Wk goes into the queries
and Wv comes after attention, so there is one KV head, whose value is the start of its key:

    query = [q Wk ; rope(q_rot)], key = [c ; r], result = Wv (softmax(scale * query . key) c)

`scale` is that of the expanded form, with YaRN's `mscale_all_dim`.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32

from eaglejax.kvcache.paged import Attend
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.config import LatentConfig, LayerConfig
from eaglejax.models.layers import Hidden, Input, Linear, OutDtype, RMSNorm, project_all
from eaglejax.models.rope import Rotation
from eaglejax.models.sharding import INPUTS, OUTPUTS, Split
from eaglejax.ops.attention.norm_rope import Heads
from eaglejax.ops.matmul.per_head import HeadRows, per_head_matmul

LATENT_NORM_EPS = 1e-6  # as in Transformers, whatever the other norms have


class Expansion(Linear):
    """`kv_b_proj`: for each head, the rows that make its keys, then those that make its values.

    It is read by head and in both directions, so the engine does not prepack it.
    """

    def __init__(self, heads: int, latent: LatentConfig, rngs: nnx.Rngs) -> None:
        size = latent.unrotated_size + latent.value_size
        super().__init__(latent.rank, heads * size, rngs, split=Split(OUTPUTS, heads, size))
        self.key_rows = HeadRows(0, latent.unrotated_size, transposed=False)
        self.value_rows = HeadRows(latent.unrotated_size, latent.value_size, transposed=True)

    def queries(
        self, q: Float[Array, "*tokens heads unrotated"]
    ) -> Float32[Array, "*tokens heads rank"]:
        """Absorb Wk: return queries that score a latent as `q` would score its key."""
        return self._by_head(self.key_rows, q)

    def values(
        self, latents: Float[Array, "*tokens heads rank"]
    ) -> Float[Array, "*tokens heads value_size"]:
        return self._by_head(self.value_rows, latents).astype(latents.dtype)

    def _by_head(self, rows: HeadRows, x: Heads) -> Array:
        sums = per_head_matmul(rows, x.reshape(-1, *x.shape[-2:]), self.weight[...])
        return sums.reshape(*x.shape[:-1], -1)


class LatentAttention(nnx.Module):
    """An MLA layer. On a mesh, each device has some of the heads, and its own copy of all KV."""

    def __init__(
        self, config: LayerConfig, inputs: int, dtype: str, is_draft: bool, rngs: nnx.Rngs
    ) -> None:
        assert config.latent is not None
        heads, latent = config.heads, config.latent
        size, row = latent.unrotated_size + config.head_size, latent.rank + config.head_size

        def query_projection(width: int) -> Linear:
            return Linear(width, heads * size, rngs, split=Split(OUTPUTS, heads, size))

        self.config, self.latent = config, latent
        self.kv_spec = KVSpec(
            1, row, dtype, config.window, is_draft, own_value_size=latent.rank, values_in_keys=True
        )
        if latent.query_rank is None:
            self.q_proj = query_projection(inputs)
        else:
            self.q_a_proj = Linear(inputs, latent.query_rank, rngs, config.qkv_bias)
            self.q_a_layernorm = RMSNorm(latent.query_rank, LATENT_NORM_EPS)
            self.q_b_proj = query_projection(latent.query_rank)
        self.kv_a_proj_with_mqa = Linear(inputs, row, rngs, config.qkv_bias)
        self.kv_a_layernorm = RMSNorm(latent.rank, LATENT_NORM_EPS)
        self.kv_b_proj = Expansion(heads, latent, rngs)
        by_head = Split(INPUTS, heads, latent.value_size)
        self.o_proj = Linear(
            heads * latent.value_size, config.hidden_size, rngs, config.output_bias, by_head
        )

    def kv_weights(self) -> tuple[Linear, ...]:
        """The projections that a drafter needs in order to extend its KV."""
        return (self.kv_a_proj_with_mqa,)

    def __call__(
        self, x: Input, rotate: Rotation, attend: Attend, memory: Any, dtype: OutDtype = None
    ) -> tuple[Hidden, Any]:
        q, kv = self._project(x)
        k, v = self._key_and_value(kv[..., None, :], rotate)
        attended, memory = attend(self.kv_spec, memory, self._queries(q, rotate), k, v)
        values = self.kv_b_proj.values(attended)
        return self.o_proj(values.reshape(*x.shape[:-1], -1), dtype), memory

    def _project(self, x: Input) -> list[Array]:
        """Project to q and kv. A drafter's q is separate, so that XLA can drop it if unused."""
        is_direct = self.latent.query_rank is None
        layers = self.q_proj if is_direct else self.q_a_proj, self.kv_a_proj_with_mqa
        q, kv = (each(x) for each in layers) if self.kv_spec.is_draft else project_all(x, *layers)
        return [q if is_direct else self.q_b_proj(self.q_a_layernorm(q)), kv]

    def _key_and_value(self, projected: Heads, rotate: Rotation) -> tuple[Heads, Heads]:
        """Build the cached key and value. An overflow becomes a NaN in the key, past the value."""
        latent, rotary = jnp.split(projected, [self.latent.rank], axis=-1)
        latent, rotary = self.kv_a_layernorm(latent), self._rotated(rotary, rotate)
        is_finite = jnp.isfinite(jnp.concatenate([latent, rotary], axis=-1)).all(-1, keepdims=True)
        value = jnp.where(is_finite, latent, 0)
        return jnp.concatenate([value, jnp.where(is_finite, rotary, jnp.nan)], axis=-1), value

    def _queries(self, projected: Float[Array, "*tokens width"], rotate: Rotation) -> Heads:
        size = self.latent.unrotated_size + self.config.head_size
        by_head = projected.reshape(*projected.shape[:-1], -1, size)
        unrotated, rotary = jnp.split(by_head, [self.latent.unrotated_size], axis=-1)
        parts = self.kv_b_proj.queries(unrotated), self._rotated(rotary.astype(jnp.float32), rotate)
        # Every `attend` scales by the key's width ** -0.5, so the queries make up the difference.
        gain = (self.config.score_scale or size**-0.5) * self.kv_spec.head_size**0.5
        q = (jnp.concatenate(parts, axis=-1) * gain).astype(projected.dtype)
        return jnp.where(jnp.isinf(q), jnp.nan, q)  # scores of minus infinity hide an overflow

    def _rotated(self, x: Heads, rotate: Rotation) -> Heads:
        """Apply RoPE. Interleaved pairs are left as halves, since queries and keys agree."""
        if self.latent.interleaved:
            x = x.reshape(*x.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(x.shape)
        return rotate(x)
