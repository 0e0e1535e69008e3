"""The gated delta rule on a whole chunk or draft tree at once, by matmuls.

A token decays the state S by e^g, and then adds k uᵀ, where u = b (v - e^g Sᵀk). Its output is Sᵀq.
Unrolled along node i's path, with G the sum of its g's and D[i, j] the decay from ancestor j,

    S_i = e^G_i S + Σ_j D[i, j] k_j u_jᵀ

So each u depends linearly on those of its ancestors, and on the state S before the root. `solve`
does the part that needs no S, `read` finishes it with one read of S, and `fold` advances S along a
path. A prefill chunk is a tree with no branch, and plain decoding a tree of one node.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from eaglejax.ops.recurrent.layout import Outputs, Rows

CHUNK = 64  # prompt tokens in one system: the work on each grows with their number

Matrix = Float32[Array, "heads group key_size value_size"]
Square = Float32[Array, "heads group rows rows"]

_matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


class Solved(NamedTuple):
    """One sequence's rows, as far as they can be computed without its state."""

    readers: Float32[Array, "heads group two_rows key_size"]  # times S: its part in u, and in Sᵀq
    updates: Float32[Array, "heads group rows value_size"]  # u, if S were zero
    scores: Square  # how much of each ancestor's u is in a row's output
    is_spoilt: Bool[Array, "heads 1 rows 1"]  # it descends from a row that overflowed


def solve(rows: Rows, ancestors: Bool[Array, "rows rows"]) -> Solved:
    """Solve the triangular system of one chunk or tree. A row counts as its own ancestor."""
    q, k = (x.swapaxes(0, 1)[:, None] for x in (rows.queries, rows.keys))
    v, g, b = map(_by_head, (rows.values, rows.log_decay[..., None], rows.strength[..., None]))
    # A weight of zero does not hide an overflow. So it is taken out here, and `read` puts it back.
    finite = [jnp.isfinite(x).all((1, 3), keepdims=True) for x in (q, k, v, g, b)]
    is_finite = jnp.stack(finite).all(0)
    q, k, v, g, b = (jnp.where(is_finite, x, 0) for x in (q, k, v, g, b))

    # Summing the g's between two nodes is more exact than subtracting their totals.
    on_path = ancestors * g.mT
    decay = jnp.exp(_matmul(on_path, 1.0 - ancestors.T)) * ancestors
    from_state = jnp.exp(on_path.sum(-1, keepdims=True))
    k_keys, q_keys = jnp.split(_matmul(jnp.concatenate([k, q], -2), k.mT), 2, -2)
    inverse = _inverse(b * decay * k_keys)
    return Solved(
        readers=jnp.concatenate([_matmul(inverse, b * from_state * k), from_state * q], -2),
        updates=_matmul(inverse, b * v),
        scores=decay * q_keys,
        is_spoilt=(ancestors & ~is_finite.mT).any(-1, keepdims=True),
    )


def read(solved: Solved, matrix: Matrix) -> tuple[Outputs, Outputs]:
    """Return each row's output and its update u."""
    recalled, carried = jnp.split(_matmul(solved.readers, matrix), 2, -2)
    updates = solved.updates - recalled
    outputs = carried + _matmul(solved.scores, updates)
    return _by_row(outputs, solved.is_spoilt), _by_row(updates, solved.is_spoilt)


def fold(
    matrix: Matrix,
    keys: Float32[Array, "rows heads key_size"],
    log_decay: Float32[Array, "rows heads group"],
    updates: Outputs,
    length: Int32[Array, ""] | int,
) -> Matrix:
    """Advance a state through the first `length` rows, each the child of the one before."""
    on_path = (jnp.arange(len(keys)) < length)[:, None]
    parts = keys.swapaxes(0, 1)[:, None], _by_head(log_decay[..., None]), _by_head(updates)
    k, g, u = (jnp.where(on_path, x, 0) for x in parts)
    is_later = np.tri(len(keys), k=-1, dtype=bool).T
    to_end = jnp.exp((is_later * g.mT).sum(-1, keepdims=True))
    return jnp.exp(g.sum(-2, keepdims=True)) * matrix + _matmul((k * to_end).mT, u)


@jax.jit
def run_uncached(rows: Rows) -> Outputs:
    """Run one whole sequence from a state of zeros, chunk by chunk. It is differentiable."""
    length, heads, group, value_size = rows.values.shape
    size = min(CHUNK, length)

    def in_chunks(part: Array) -> Array:
        padded = jnp.pad(part, [(0, -length % size)] + [(0, 0)] * (part.ndim - 1))
        return padded.reshape(-1, size, *part.shape[1:])

    @jax.checkpoint
    def advance(matrix: Matrix, chunk: Rows) -> tuple[Matrix, Outputs]:
        outputs, updates = read(solve(chunk, jnp.tri(size, dtype=bool)), matrix)
        return fold(matrix, chunk.keys, chunk.log_decay, updates, size), outputs

    blank = jnp.zeros((heads, group, rows.keys.shape[-1], value_size), jnp.float32)
    outputs = jax.lax.scan(advance, blank, jax.tree.map(in_chunks, rows))[1]
    return outputs.reshape(-1, heads, group, value_size)[:length]


def _inverse(matrix: Square) -> Square:
    """Invert I + L, where L is what lies below the matrix's diagonal.

    The inverse is built on ever larger diagonal blocks, by matmuls alone. Unlike the series
    I - L + L² - ..., no step holds numbers larger than the result's.
    """
    i, j = np.indices(matrix.shape[-2:])

    def joining(size: int) -> Square:
        """The part of L that joins two neighbouring blocks of this size into one."""
        return matrix * ((i // size == j // size + 1) & (i // size % 2 == 1))

    inverse = np.float32(i == j) - joining(1)
    for level in range(1, (len(i) - 1).bit_length()):
        inverse -= _matmul(_matmul(inverse, joining(2**level)), inverse)
    return inverse


def _by_head(x: Float32[Array, "rows heads group n"]) -> Float32[Array, "heads group rows n"]:
    return jnp.moveaxis(x, 0, 2)


def _by_row(x: Float32[Array, "heads group rows n"], is_spoilt: Bool[Array, "..."]) -> Outputs:
    return jnp.moveaxis(jnp.where(is_spoilt, jnp.nan, x), 2, 0)
