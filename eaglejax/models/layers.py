"""Linear layers, norms, the MLP and sharded logits, for targets and drafters alike.

Attributes are named as in Hugging Face checkpoints, so a weight's path is its tensor's name.
On a mesh, each device runs this same code on its slices of the weights (see `sharding.py`).
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, Shaped

from eaglejax.mesh import MODEL, AnyMesh, maybe_shard_map, mesh_of, split_if_even
from eaglejax.models.config import LayerConfig
from eaglejax.models.sharding import INPUTS, OUTPUTS, Split, Splittable, row_wise, weight_specs
from eaglejax.ops.matmul import project
from eaglejax.ops.matmul.streaming import Splits, prefers_stored, streaming_splits
from eaglejax.ops.matmul.streaming_weight import StreamingWeight
from eaglejax.ops.numerics import ACTIVATIONS, branch_dtype, norm_gain, rms_norm
from eaglejax.quantised import QuantisedWeight

Hidden = Float[Array, "*tokens hidden"]
Input = Float[Array, "*tokens in"]
Output = Float[Array, "*tokens out"]
OutDtype = DTypeLike | None  # of a layer's result; None: that of its input
Branch = Hidden | Splits  # a residual branch's output: see `summed`
Result = TypeVar("Result")


class Buffer(nnx.Variable):
    """A checkpoint's tensor that is not an `nnx.Param`: neither trained, nor cast by `dtype`."""


class Linear(Splittable):
    """A linear layer, stored `[out, in]`. An embedding table is one too, with a row a token."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rngs: nnx.Rngs,
        bias: bool = False,
        split: Split | None = None,
        logit_cap: float | None = None,
    ) -> None:
        self.split, self.logit_cap = split, logit_cap
        self.weight = nnx.Param(jax.random.normal(rngs.params(), (outputs, inputs)) * inputs**-0.5)
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias else None

    def __call__(self, x: Input, dtype: OutDtype = None) -> Output:
        """Apply the layer. A sum over devices uses a narrow dtype, to spare their links."""
        summed = branch_dtype(x.dtype) if self.is_partial else dtype
        (y,) = project(*self._operands(x), out_dtype=summed)
        return self.finish(y).astype(dtype or x.dtype)

    def as_branch(self, x: Input, dtype: OutDtype = None) -> Branch:
        """Apply the layer that ends a residual branch, and leave a streaming matmul unsummed."""
        weight, tokens = self.weight[...], math.prod(x.shape[:-1])
        streams = isinstance(weight, StreamingWeight) and not prefers_stored(weight, tokens)
        if not streams or self.bias is not None or self.is_partial or mesh_of(weight):
            return self(x, dtype)
        return streaming_splits(dtype or x.dtype, *self._operands(x))

    def _operands(self, x: Input) -> tuple[Array, Any]:
        """The matmul's operands. A shard of a quantised weight may need other devices' inputs."""
        weight = self.weight[...]
        has_codes = isinstance(weight, QuantisedWeight | StreamingWeight)
        if not (has_codes and self.split and self.split.axis == INPUTS):
            return x, weight
        if self.is_partial and weight.order is not None:
            whole = jax.lax.all_gather(x, MODEL, axis=-1, tiled=True)
            return whole[..., weight.order], replace(weight, order=None)
        if x.shape[-1] < weight.shape[INPUTS]:  # the weight could not be split as its inputs are
            return jax.lax.all_gather(x, MODEL, axis=-1, tiled=True), weight
        return x, weight

    @property
    def is_partial(self) -> bool:
        """Whether each device's matmul gives only a partial sum."""
        return self.split is not None and self.split.axis == INPUTS and self.slices > 1

    @property
    def slices(self) -> int:
        """How many devices share the matrix, if this is one device's slice of it; else 1."""
        if self.split is None or MODEL not in jax.sharding.get_abstract_mesh().manual_axes:
            return 1
        return self.split.parts * self.split.part_size // self.weight.shape[self.split.axis]

    @row_wise
    def rows(self, token_ids: Int32[Array, "*tokens"], dtype: str) -> Hidden:
        """Look up the tokens' embeddings."""
        # In a loop on a CPU, XLA would otherwise widen the whole table to float32 beforehand.
        table, token_ids = jax.lax.optimization_barrier((self.weight[...], token_ids))
        if self.slices == 1:
            return table[token_ids].astype(dtype)
        owners, places = jnp.divmod(token_ids, len(table))
        is_own = owners[..., None] == jax.lax.axis_index(MODEL)
        return jax.lax.psum(jnp.where(is_own, table[places].astype(dtype), 0), MODEL)

    @row_wise
    def logits(self, x: Hidden) -> Float[Array, "*tokens vocab"]:
        own = self.own_logits(x)
        return own if self.slices == 1 else jax.lax.all_gather(own, MODEL, axis=-1, tiled=True)

    def own_logits(self, x: Hidden) -> Float[Array, "*tokens own_vocab"]:
        """The float32 logits for this device's part of the vocabulary."""
        return soft_cap(project(x, self.weight[...], out_dtype=jnp.float32)[0], self.logit_cap)

    def finish(self, y: Output) -> Output:
        """Add up the devices' partial sums, and add the bias once."""
        if self.is_partial:
            y = jax.lax.psum(y, MODEL)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


def summed(branch: Branch) -> Hidden:
    """Return a branch's output as an array. `Residual.with_norm` can take it as it is."""
    return branch.total() if isinstance(branch, Splits) else branch


def token_table(hidden: int, vocab: int, rngs: nnx.Rngs, logit_cap: float | None = None) -> Linear:
    """Build an embedding or an output layer, which a mesh splits by vocabulary."""
    return Linear(hidden, vocab, rngs, split=Split(OUTPUTS, vocab), logit_cap=logit_cap)


def soft_cap(logits: Array, cap: float | None) -> Array:
    """Squash logits to within `cap`, but leave infinities, so that an overflow is detected."""
    if cap is None:
        return logits
    return jnp.where(jnp.isinf(logits), logits, cap * jnp.tanh(logits / cap))


def project_all(x: Input, *layers: Linear) -> list[Array]:
    """Apply several layers to one input in one call, so that one kernel can serve them all."""
    outputs = project(x, *(layer.weight[...] for layer in layers))
    return [layer.finish(y) for y, layer in zip(outputs, layers, strict=True)]


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, offset: float = 0.0) -> None:
        self.weight = nnx.Param(jnp.full(width, 1 - offset, jnp.float32))
        self.eps, self.offset = eps, offset

    @classmethod
    def of(cls, layer: LayerConfig, width: int | None = None) -> "RMSNorm":
        return cls(width or layer.hidden_size, layer.norm_eps, layer.norm_offset)

    @property
    def gain(self) -> Float[Array, "hidden"]:
        return norm_gain(self.weight[...], self.offset)

    def __call__(self, x: Hidden, dtype: OutDtype = None) -> Hidden:
        return rms_norm(x, self.weight[...], self.eps, self.offset).astype(dtype or x.dtype)


class MLP(nnx.Module):
    def __init__(self, config: LayerConfig, rngs: nnx.Rngs) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.activation = config.activation
        self.gate_proj = Linear(hidden, inner, rngs, config.mlp_bias, Split(OUTPUTS, inner))
        self.up_proj = Linear(hidden, inner, rngs, config.mlp_bias, Split(OUTPUTS, inner))
        self.down_proj = Linear(inner, hidden, rngs, config.mlp_bias, Split(INPUTS, inner))

    def __call__(self, x: Hidden, dtype: OutDtype = None) -> Branch:
        gate, up = project_all(x, self.gate_proj, self.up_proj)
        return self.down_proj.as_branch(ACTIVATIONS[self.activation](gate) * up, dtype)


def map_logits(
    function: Callable[..., Result],
    layer: Linear,
    x: Float[Array, "rows hidden"],
    *columns: Shaped[Array, "rows"],
    shared: tuple = (),
    base: Float[Array, "groups vocab"] | None = None,
) -> Result:
    """Compute `function(layer.logits(x), *columns, *shared)`, where it works row by row.

    On a mesh, each device makes the logits of part of the vocabulary. An all-to-all then gives each
    a share of whole rows. That moves a fraction of what an all-gather would, and `function` needs
    no collective. It may close over no array: pass those as `shared`. Each row of `base` is added
    to an equal run of the logits' rows.
    """

    def with_base(logits: Array, base: Array | None) -> Array:
        return logits if base is None else logits + jnp.repeat(base, len(x) // len(base), axis=0)

    # Op by op, a loop cannot branch on each device's own values.
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return function(with_base(layer.logits(x), base), *columns, *shared)

    def share_rows(layer: Linear, x: Array, base: Array, columns: tuple, shared: tuple) -> Result:
        logits, devices = with_base(layer.own_logits(x), base), layer.slices
        if devices == 1:
            return function(logits, *columns, *shared)
        padded = jnp.pad(logits, ((0, -len(x) % devices), (0, 0)))
        whole = jax.lax.all_to_all(padded, MODEL, split_axis=0, concat_axis=1, tiled=True)
        own = len(whole) * jax.lax.axis_index(MODEL) + jnp.arange(len(whole))
        results = function(whole, *(column.take(own, mode="clip") for column in columns), *shared)
        return jax.tree.map(
            lambda result: jax.lax.all_gather(result, MODEL, tiled=True)[: len(x)], results
        )

    mesh = mesh_of(layer)
    specs = weight_specs(layer, mesh), P(), _by_token(layer, mesh), P(), P()
    return maybe_shard_map(share_rows, mesh, specs, P())(layer, x, base, columns, shared)


def split_logits(layer: Linear, x: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
    """Compute logits and leave them sharded by vocabulary, as a `base` for `map_logits`."""
    mesh = mesh_of(layer)
    specs = weight_specs(layer, mesh), P()
    return maybe_shard_map(Linear.own_logits, mesh, specs, _by_token(layer, mesh))(layer, x)


def _by_token(layer: Linear, mesh: AnyMesh | None) -> P:
    return P(None, split_if_even(mesh, MODEL, layer.split.parts) if layer.split else None)
