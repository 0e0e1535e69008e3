"""The small parts of a model, for targets and heads alike.

Attributes are named as in Hugging Face checkpoints, so a weight's path is its tensor's name.
On a mesh, each device runs this same code on its slices of the weights (see `sharding.py`).

Working on whole rows of logits, although each device makes only its own tokens' columns.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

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
from eaglejax.ops.numerics import ACTIVATIONS, branch_dtype
from eaglejax.quantised import QuantisedWeight

Hidden = Float[Array, "*tokens hidden"]


class Buffer(nnx.Variable):
    """Part of a checkpoint, but not an `nnx.Param`: neither trained, nor rounded by `dtype`."""


class Linear(Splittable):
    """A matrix stored `[out, in]`. An embedding table is one too, with a row for each token."""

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

    def __call__(
        self, x: Float[Array, "*tokens in"], dtype: DTypeLike | None = None
    ) -> Float[Array, "*tokens out"]:
        """As `dtype`, or as `x` is. A sum over devices stays narrow, to spare their links."""
        summed = branch_dtype(x.dtype) if self.is_partial else dtype
        (product,) = project(*self._operands(x), out_dtype=summed)
        return self.finish(product).astype(dtype or x.dtype)

    def _operands(self, x: Float[Array, "*tokens in"]) -> tuple[Array, Array | QuantisedWeight]:
        """A device's part of a packed matrix may need inputs that other devices made."""
        weight = self.weight[...]
        if (
            not isinstance(weight, QuantisedWeight)
            or self.split is None
            or self.split.axis != INPUTS
        ):
            return x, weight
        if self.is_partial and weight.order is not None:
            whole = jax.lax.all_gather(x, MODEL, axis=-1, tiled=True)
            return whole[..., weight.order], replace(weight, order=None)
        if x.shape[-1] < weight.shape[INPUTS]:  # it could not be cut where the inputs are
            return jax.lax.all_gather(x, MODEL, axis=-1, tiled=True), weight
        return x, weight

    @property
    def is_partial(self) -> bool:
        """Whether each device's product is only a term of the whole."""
        return self.split is not None and self.split.axis == INPUTS and self.slices > 1

    @property
    def slices(self) -> int:
        """How many devices share the matrix, if this is one device's slice of it; else 1."""
        if self.split is None or MODEL not in jax.sharding.get_abstract_mesh().manual_axes:
            return 1
        return self.split.parts * self.split.part_size // self.weight.shape[self.split.axis]

    @row_wise
    def rows(self, token_ids: Int32[Array, "*tokens"], dtype: str) -> Hidden:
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
        return soft_cap(project(x, self.weight[...], out_dtype=jnp.float32)[0], self.logit_cap)

    def finish(self, product: Float[Array, "*tokens out"]) -> Float[Array, "*tokens out"]:
        """Sum the devices' partial products, and add the bias once."""
        if self.is_partial:
            product = jax.lax.psum(product, MODEL)
        return product if self.bias is None else product + self.bias[...].astype(product.dtype)


def token_table(hidden: int, vocab: int, rngs: nnx.Rngs, logit_cap: float | None = None) -> Linear:
    """An embedding or an output layer."""
    return Linear(hidden, vocab, rngs, split=Split(OUTPUTS, vocab), logit_cap=logit_cap)


def soft_cap(logits: Array, cap: float | None) -> Array:
    """An overflow stays in sight."""
    return (
        logits
        if cap is None
        else jnp.where(jnp.isinf(logits), logits, cap * jnp.tanh(logits / cap))
    )


def project_all(x: Float[Array, "*tokens in"], *layers: Linear) -> list[Array]:
    """Several layers on one input, in one call: a CPU then wakes its threads once."""
    products = project(x, *(layer.weight[...] for layer in layers))
    return [layer.finish(product) for product, layer in zip(products, layers, strict=True)]


def normalise(x: Hidden, eps: float) -> Hidden:
    """To a root mean square of 1, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, offset: float = 0.0) -> None:
        self.weight = nnx.Param(jnp.full(width, 1 - offset, jnp.float32))
        self.eps, self.offset = eps, offset

    @classmethod
    def of(cls, layer: LayerConfig, width: int | None = None) -> "RMSNorm":
        return cls(width or layer.hidden_size, layer.norm_eps, layer.norm_offset)

    @property
    def gain(self) -> Float[Array, "hidden"]:
        weight = self.weight[...].astype(jnp.float32)
        return weight + self.offset if self.offset else weight

    def __call__(self, x: Hidden, dtype: DTypeLike | None = None) -> Hidden:
        return (normalise(x, self.eps) * self.gain).astype(dtype or x.dtype)


class MLP(nnx.Module):
    def __init__(self, config: LayerConfig, rngs: nnx.Rngs) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.activation = config.activation
        self.gate_proj = Linear(hidden, inner, rngs, config.mlp_bias, Split(OUTPUTS, inner))
        self.up_proj = Linear(hidden, inner, rngs, config.mlp_bias, Split(OUTPUTS, inner))
        self.down_proj = Linear(inner, hidden, rngs, config.mlp_bias, Split(INPUTS, inner))

    def __call__(self, x: Hidden, dtype: DTypeLike | None = None) -> Hidden:
        gate, up = project_all(x, self.gate_proj, self.up_proj)
        return self.down_proj(ACTIVATIONS[self.activation](gate) * up, dtype)


Result = TypeVar("Result")


def map_logits(
    function: Callable[..., Result],
    layer: Linear,
    x: Float[Array, "rows hidden"],
    *columns: Shaped[Array, "rows"],
    shared: tuple = (),
    base: Float[Array, "groups vocab"] | None = None,
) -> Result:
    """`function(layer.logits(x), *columns, *shared)`, for a function that works row by row.

    Devices trade columns for rows, and each works on its share of the rows. That moves a fraction
    of what gathering the logits would, and `function` needs no collective. It may close over no
    array: pass those as `shared`. Each row of `base` is added to an equal run of the logits' rows.
    """

    def based(logits: Array, base: Array | None) -> Array:
        return logits if base is None else logits + jnp.repeat(base, len(x) // len(base), axis=0)

    # Op by op, a loop cannot branch on each device's own values.
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return function(based(layer.logits(x), base), *columns, *shared)

    def share_rows(layer: Linear, x: Array, base: Array, columns: tuple, shared: tuple) -> Result:
        logits, devices = based(layer.own_logits(x), base), layer.slices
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
    """Left on the devices that made them, to be a `base`."""
    mesh = mesh_of(layer)
    specs = weight_specs(layer, mesh), P()
    return maybe_shard_map(Linear.own_logits, mesh, specs, _by_token(layer, mesh))(layer, x)


def _by_token(layer: Linear, mesh: AnyMesh | None) -> P:
    return P(None, split_if_even(mesh, MODEL, layer.split.parts) if layer.split else None)
