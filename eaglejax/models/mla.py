"""Multi-head latent attention (MLA).

A token keeps one vector for all heads: its normed latent c, then its rotated key r. `kv_b_proj`
would expand c into each head's keys (by Wk) and values (by Wv). In the *absorbed* form, Wk
goes into the queries and Wv comes after attention. That leaves one KV head, whose value is the
start of its key:

    query = [q Wk ; rope(q_rot)], key = [c ; r], result = Wv (softmax(scale * query . key) c)

`scale` is that of the expanded form, with YaRN's `mscale_all_dim`. `ops/attention/latent.py`
chooses between the forms.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from eaglejax.kvcache.paged import Attend, PagedAttend
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.config import LatentConfig, LayerConfig
from eaglejax.models.layers import Branch, Input, Linear, OutDtype, RMSNorm, project_all
from eaglejax.models.rope import Rotation
from eaglejax.models.sharding import INPUTS, OUTPUTS, Split
from eaglejax.ops.attention.latent_forms import LatentQueries, padded
from eaglejax.ops.attention.norm_rope import Heads, infinity_to_nan
from eaglejax.ops.matmul.per_head import HeadRows

LATENT_NORM_EPS = 1e-6  # as in Transformers, whatever the other norms have
TPU_LANES = 128


class Expansion(Linear):
    """`kv_b_proj`: for each head, the rows that make its keys, then those that make its values.

    It is read by head and in both directions, so it is never packed as other matrices are.
    """

    def __init__(self, heads: int, latent: LatentConfig, rngs: nnx.Rngs) -> None:
        size = latent.unrotated_size + latent.value_size
        super().__init__(latent.rank, heads * size, rngs, split=Split(OUTPUTS, heads, size))
        self.key_rows = HeadRows(0, latent.unrotated_size, transposed=False)
        self.value_rows = HeadRows(latent.unrotated_size, latent.value_size, transposed=True)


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
        self.pad_rows_for(jax.default_backend())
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

    def pad_rows_for(self, platform: str) -> None:
        """Pad the cached rows to whole lanes on a TPU, whose kernel can copy no others."""
        row = self.latent.rank + self.config.head_size
        padding = -row % TPU_LANES if platform == "tpu" else 0
        self.kv_spec = replace(self.kv_spec, head_size=row + padding)

    def kv_weights(self) -> tuple[Linear, ...]:
        """The projections that a drafter needs in order to extend its KV."""
        return (self.kv_a_proj_with_mqa,)

    def __call__(
        self, x: Input, rotate: Rotation, attend: Attend, memory: Any, dtype: OutDtype = None
    ) -> tuple[Branch, Any]:
        q, kv = self._project(x)
        k, v = self._key_and_value(kv[..., None, :], rotate)
        queries, spec = self._queries(q, rotate), self.kv_spec
        if isinstance(attend, PagedAttend):
            values, memory = attend.latent(spec, memory, queries, k, v)
        else:
            latents, memory = attend(spec, memory, queries.absorbed(spec.head_size), k, v)
            values = queries.values(latents)
        return self.o_proj.as_branch(values.reshape(*x.shape[:-1], -1), dtype), memory

    def _project(self, x: Input) -> list[Array]:
        """Project to q and kv. A drafter's q is separate, so that XLA can drop it if unused."""
        is_direct = self.latent.query_rank is None
        layers = self.q_proj if is_direct else self.q_a_proj, self.kv_a_proj_with_mqa
        q, kv = (each(x) for each in layers) if self.kv_spec.is_draft else project_all(x, *layers)
        return [q if is_direct else self.q_b_proj(self.q_a_layernorm(q)), kv]

    def _key_and_value(self, projected: Heads, rotate: Rotation) -> tuple[Heads, Heads]:
        """Build the cached key and value. An overflow becomes a NaN in the key, past the value."""
        latent, rotary = jnp.split(projected, [self.latent.rank], axis=-1)
        # The norm spreads a NaN over the latent, so no other reduction need look for one.
        latent = self.kv_a_layernorm(infinity_to_nan(latent))
        rotary, is_spoilt = (
            infinity_to_nan(self._rotated(rotary, rotate)),
            jnp.isnan(latent[..., :1]),
        )
        value = jnp.where(is_spoilt, 0, latent)
        key = jnp.concatenate([value, jnp.where(is_spoilt, jnp.nan, rotary)], axis=-1)
        return padded(key, self.kv_spec.head_size), value

    def _queries(self, projected: Float[Array, "*tokens width"], rotate: Rotation) -> LatentQueries:
        size, up = self.latent.unrotated_size + self.config.head_size, self.kv_b_proj
        by_head = projected.reshape(*projected.shape[:-1], -1, size)
        unrotated, rotary = jnp.split(by_head, [self.latent.unrotated_size], axis=-1)
        rotated = self._rotated(rotary.astype(jnp.float32), rotate)
        scale = self.config.score_scale or size**-0.5
        return LatentQueries(unrotated, rotated, up.weight[...], up.key_rows, up.value_rows, scale)

    def _rotated(self, x: Heads, rotate: Rotation) -> Heads:
        """Apply RoPE. Interleaved pairs are left as halves, since queries and keys agree."""
        if self.latent.interleaved:  # XLA would give a transpose a kernel of its own
            x = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
        return rotate(x)


def latent_layers(models: Any) -> list[LatentAttention]:
    return [node for _, node in nnx.iter_graph(models) if isinstance(node, LatentAttention)]
