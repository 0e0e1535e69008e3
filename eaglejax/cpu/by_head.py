"""Products in which each head has its own rows of one stored matrix.

On a CPU, XLA would widen or unpack the whole matrix at every step, which takes far longer than
the product. So there a loop takes one head's rows at a time, and their copy stays in the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from eaglejax.quantised import QuantisedWeight

Heads = Float[Array, "tokens heads _size"]
Sums = Float32[Array, "tokens heads _size"]
Matrix = Float[Array, "heads_rows columns"] | QuantisedWeight


@dataclass(frozen=True)
class HeadRows:
    """Which of each head's rows take part."""

    start: int
    count: int
    transposed: bool  # `x @ rows.T`, as in a linear layer; else `x @ rows`


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def per_head_matmul(rows: HeadRows, x: Heads, weight: Matrix) -> Sums:
    cpu, default = partial(_in_turn, rows), partial(_when_needed, rows)
    return lax.platform_dependent(x, weight, cpu=cpu, default=default)


@per_head_matmul.defjvp
def _by_head_jvp(rows: HeadRows, primals: tuple, tangents: tuple) -> tuple[Sums, Sums]:
    """The backward pass unpacks again, so that it need not keep every layer's copy."""
    changes = jax.jvp(jax.checkpoint(partial(_at_once, rows)), primals, tangents)[1]
    return per_head_matmul(rows, *primals), changes


def _at_once(rows: HeadRows, x: Heads, weight: Matrix) -> Sums:
    def own(part: Array) -> Array:
        by_head = part.reshape(x.shape[1], -1, part.shape[-1])
        return by_head[:, rows.start : rows.start + rows.count]

    return _product(rows, x, _map_rows(own, weight))


def _when_needed(rows: HeadRows, x: Heads, weight: Matrix) -> Sums:
    """The rows wait for x. Or XLA would copy every layer's before a loop, and keep them all."""
    return _at_once(rows, *lax.optimization_barrier((x, weight)))


def _in_turn(rows: HeadRows, x: Heads, weight: Matrix) -> Sums:
    heads, each = x.shape[1], len(weight) // x.shape[1]

    def one_head(inputs: tuple[Array, Array]) -> Array:
        head, own_x = inputs
        # Without the barrier, XLA widens the whole matrix before the loop.
        whole, start = lax.optimization_barrier((weight, head * each + rows.start))
        own = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=rows.count)
        return _product(rows, own_x, _map_rows(own, whole))

    return lax.map(one_head, (jnp.arange(heads), x.swapaxes(0, 1))).swapaxes(0, 1)


def _map_rows(function: Callable[[Array], Array], weight: Matrix) -> Matrix:
    """A packed matrix's order of columns is the same for all its rows."""
    if not isinstance(weight, QuantisedWeight):
        return function(weight)
    return replace(jax.tree.map(function, replace(weight, order=None)), order=weight.order)


def _product(rows: HeadRows, x: Array, own: Matrix) -> Array:
    """For one head, or with an axis of heads in both."""
    return jnp.einsum(
        "t...c,...rc->t...r" if rows.transposed else "t...r,...rc->t...c",
        x,
        own.astype(x.dtype),
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
