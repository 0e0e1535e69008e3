"""Matmuls in which each head has its own rows of one stored matrix, as MLA's `kv_b_proj` does.

On a CPU, XLA would widen or dequantise the whole matrix at every step, which takes far longer than
the matmul. So there a loop takes one head's rows at a time, and their copy stays in the cache.
An accelerator would copy the rows at every step too, so there loading makes `SplitRows` of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import EllipsisType

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from eaglejax.quantised import QuantisedWeight

Heads = Float[Array, "tokens heads _size"]
Sums = Float32[Array, "tokens heads _size"]
Stored = Float[Array, "heads_rows columns"] | QuantisedWeight


@dataclass(frozen=True)
class HeadRows:
    """Which of each head's rows take part."""

    start: int
    count: int
    transposed: bool  # `x @ rows.T`, as in a linear layer; else `x @ rows`


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitRows:
    """A matrix as one dense array for each `HeadRows`, which a matmul reads in place."""

    by_start: dict[int, Float[Array, "heads _rows columns"]]

    @property
    def shape(self) -> tuple[int, ...]:
        runs = list(self.by_start.values())
        return sum(run.shape[0] * run.shape[1] for run in runs), runs[0].shape[2]

    def __getitem__(self, whole: EllipsisType) -> "SplitRows":
        """Support `variable[...]`, which is how a layer reads its weight."""
        return self


Matrix = Stored | SplitRows


@partial(jax.jit, static_argnums=(1, 2))
def split_rows(weight: Stored, runs: tuple[HeadRows, ...], dtype: str) -> SplitRows:
    """Cut the matrix once, and convert it to the arithmetic's `dtype` as each matmul would."""
    heads = len(weight) // sum(run.count for run in runs)  # under `shard_map`, one device's
    return SplitRows({run.start: rows_by_head(run, weight, heads).astype(dtype) for run in runs})


def rows_by_head(rows: HeadRows, weight: Matrix, heads: int) -> Stored:
    """Take each head's `rows`, as a stack of matrices that is still quantised if `weight` is."""
    if isinstance(weight, SplitRows):
        return weight.by_start[rows.start]

    def own(part: Array) -> Array:
        return part.reshape(heads, -1, part.shape[-1])[:, rows.start : rows.start + rows.count]

    return _map_rows(own, weight)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def per_head_matmul(rows: HeadRows, x: Heads, weight: Matrix) -> Sums:
    """Multiply each head of x by its own `rows` of `weight`, giving float32."""
    if isinstance(weight, SplitRows):
        return _at_once(rows, x, weight)
    cpu, default = partial(_head_by_head, rows), partial(_when_needed, rows)
    return lax.platform_dependent(x, weight, cpu=cpu, default=default)


@per_head_matmul.defjvp
def _jvp(rows: HeadRows, primals: tuple, tangents: tuple) -> tuple[Sums, Sums]:
    """Dequantise again in the backward pass, so that it need not keep every layer's copy."""
    changes = jax.jvp(jax.checkpoint(partial(_at_once, rows)), primals, tangents)[1]
    return per_head_matmul(rows, *primals), changes


def _at_once(rows: HeadRows, x: Heads, weight: Matrix) -> Sums:
    return _einsum(rows, x, rows_by_head(rows, weight, x.shape[1]))


def _when_needed(rows: HeadRows, x: Heads, weight: Matrix) -> Sums:
    """Copy the rows only once x is ready, or XLA would copy every layer's before a loop."""
    return _at_once(rows, *lax.optimization_barrier((x, weight)))


def _head_by_head(rows: HeadRows, x: Heads, weight: Stored) -> Sums:
    heads, each = x.shape[1], len(weight) // x.shape[1]

    def one_head(inputs: tuple[Array, Array]) -> Array:
        head, own_x = inputs
        # Without the barrier, XLA widens the whole matrix before the loop.
        whole, start = lax.optimization_barrier((weight, head * each + rows.start))
        own = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=rows.count)
        return _einsum(rows, own_x, _map_rows(own, whole))

    return lax.map(one_head, (jnp.arange(heads), x.swapaxes(0, 1))).swapaxes(0, 1)


def _map_rows(function: Callable[[Array], Array], weight: Stored) -> Stored:
    """Apply `function` to each per-row array of `weight`: all but a quantised one's `order`."""
    if not isinstance(weight, QuantisedWeight):
        return function(weight)
    return replace(jax.tree.map(function, replace(weight, order=None)), order=weight.order)


def _einsum(rows: HeadRows, x: Array, own: Stored) -> Array:
    """Multiply one head, or all heads if both operands have that axis."""
    return jnp.einsum(
        "t...c,...rc->t...r" if rows.transposed else "t...r,...rc->t...c",
        x,
        own.astype(x.dtype),
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
