"""Two Mosaic GPU kernels that come before the experts' matmuls: routing, and grouping by expert.

In both, a program takes one token, and its threads share the experts. In routing, which is a chain
of reductions, each warp has them all and so needs no shared memory. `ops/moe` has the references.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from eaglejax.ops.add_norm import THREADS
from eaglejax.ops.moe.ranks import ordered_bits
from eaglejax.ops.moe.routing import LANES, Bias, Routes, Rule
from eaglejax.ops.moe.rows import Blocks, Choices, most_tiles
from eaglejax.pallas.streaming.unpack import COMPILER_PARAMS, load, store

Tokens = Float[Array, "tokens hidden"]
Keys = Int32[Array, "experts"]

BY_LANE = plgpu.Layout.TILED(
    plgpu.Tiling(((LANES,), (1,))),
    warp_dims=(plgpu.Replicated(THREADS // LANES),),
    lane_dims=(-2,),
    vector_dim=-1,
)
TAKEN = -(2**31)  # below every key
COUNTED_AT_ONCE = 8  # tokens, whose loads overlap


def route(
    x: Tokens,
    logits: Float32[Array, "tokens experts"],
    bias: Bias | None,
    rule: Rule,
    interpret: Any = None,
) -> Routes:
    """Choose each token's experts, and weigh them."""
    tokens, count = logits.shape

    def kernel(inputs: tuple, experts: Any, weights: Any) -> None:
        x, logits, bias = inputs
        token, ids = lax.axis_index("token"), _ids(count, BY_LANE)
        scores = load(logits.at[token], layout=BY_LANE, optimized=False)
        is_real = jnp.where(_row(x.at[token]).astype(jnp.float32) != 0, 1, 0).max() > 0
        if bias is None:
            scores = jnp.exp(scores - scores.max())
            priority = scores = scores / scores.sum()
        else:
            scores = jax.nn.sigmoid(scores)
            priority = scores + load(bias, layout=BY_LANE, optimized=False).astype(jnp.float32)
        if rule.chosen_groups < rule.groups:
            priority = _within_best_groups(priority, ids, rule)
        chosen = _top(priority, ids, rule.chosen)
        own = [_at(scores, ids, expert) for expert in chosen]
        total = sum(own[1:], own[0]) + 1e-20 if rule.normalise else 1.0
        for index, (expert, score) in enumerate(zip(chosen, own, strict=True)):
            experts[token, index] = jnp.where(is_real, expert, count)
            weights[token, index] = score / total * rule.scale

    shapes = [((tokens, rule.chosen), dtype) for dtype in (jnp.int32, jnp.float32)]
    return Routes(*_launch(kernel, "route_tokens", tokens, shapes, interpret)((x, logits, bias)))


def _top(values: Float32[Array, "experts"], ids: Keys, count: int) -> list[Array]:
    """Return the indices of the largest values, the lowest first among equals."""
    keys, found = jnp.maximum(ordered_bits(values), TAKEN + 1), []
    for _ in range(count):
        found.append(jnp.where(keys == keys.max(), ids, len(ids)).min())
        keys = jnp.where(ids == found[-1], TAKEN, keys)
    return found


def _within_best_groups(
    priority: Float32[Array, "experts"], ids: Keys, rule: Rule
) -> Float32[Array, "experts"]:
    size = len(ids) // rule.groups
    members = [(ids >= first) & (ids < first + size) for first in range(0, len(ids), size)]
    by_group = priority  # ends with a group's score at its first expert, and -inf at the others
    for group, is_member in enumerate(members):
        own = jnp.where(is_member, priority, -jnp.inf)
        first, second = (_at(own, ids, expert) for expert in _top(own, ids, 2))
        others = jnp.where(is_member, -jnp.inf, by_group)
        by_group = jnp.where(ids == group * size, first + second, others)
    kept = jnp.where(ids < 0, priority, -jnp.inf)
    for first in _top(by_group, ids, rule.chosen_groups):
        kept = jnp.where((ids >= first) & (ids < first + size), priority, kept)
    return kept


def group_rows(
    x: Tokens, choices: Choices, experts: int, size: int, interpret: Any = None
) -> Blocks:
    """Copy each token into a block of `size` rows for each of its experts."""
    (tokens, chosen), blocks = choices.shape, most_tiles(choices.size, experts, size)
    padded, at_once = pl.cdiv(experts, THREADS) * THREADS, math.gcd(tokens, COUNTED_AT_ONCE)

    def kernel(inputs: tuple, rows: Any, plan: Any, places: Any) -> None:
        x, choices = inputs
        token, ids = lax.axis_index("token"), _ids(padded, _by_thread(padded))
        row = _row(x.at[token])

        def count(step: Array, counts: tuple[Keys, Keys]) -> tuple[Keys, Keys]:
            """Count each expert's tokens: those before this one, and all of them."""
            earlier, total = counts
            for other in (step * at_once + offset for offset in range(at_once)):
                is_chosen = reduce(or_, (ids == choices[other, index] for index in range(chosen)))
                earlier = jnp.where(other == token, total, earlier)
                total += jnp.where(is_chosen, 1, 0)
            return earlier, total

        earlier, total = lax.fori_loop(0, tokens // at_once, count, (ids * 0, ids * 0))
        own_blocks = jnp.where(ids < experts, lax.div(total + (size - 1), size), 0)
        in_use = own_blocks.sum()

        @pl.when(token == 0)
        def _() -> None:
            plan[0] = in_use

        def place_pair(index: int) -> None:
            expert = choices[token, index]
            before = jnp.where(ids == expert, earlier, 0)
            place = jnp.where(ids < expert, own_blocks * size, before).sum()
            places[token, index] = jnp.where(expert < experts, place, 0)
            pl.when(expert < experts)(lambda: store(rows.at[place], row))

            @pl.when((expert < experts) & (lax.rem(place, size) == 0))
            def _() -> None:
                plan[1 + lax.div(place, size)] = expert

        for index in range(chosen):
            place_pair(index)

    shapes = [
        ((blocks * size, x.shape[1]), x.dtype),
        ((1 + blocks,), jnp.int32),
        (choices.shape, jnp.int32),
    ]
    return Blocks(*_launch(kernel, "group_rows_by_expert", tokens, shapes, interpret)((x, choices)))


def _ids(count: int, layout: Any) -> Keys:
    return plgpu.broadcasted_iota(jnp.int32, (count,), 0, layout=layout)


def _at(values: Float32[Array, "experts"], ids: Keys, index: Array) -> Array:
    return jnp.where(ids == index, values, 0.0).sum()


def _by_thread(size: int) -> Any:
    return plgpu.Layout.WG_STRIDED((size,), vec_size=math.gcd(size // THREADS, 4))


def _row(ref: Any) -> Float[Array, "hidden"]:
    return load(ref, layout=_by_thread(ref.shape[0]), optimized=False)


def _launch(
    kernel: Callable[..., None], name: str, tokens: int, shapes: list[tuple], interpret: Any
) -> Callable[..., tuple]:
    return plgpu.kernel(
        kernel,
        out_type=tuple(jax.ShapeDtypeStruct(*each) for each in shapes),
        grid=(tokens,),
        grid_names=("token",),
        compiler_params=COMPILER_PARAMS,
        interpret=interpret,
        kernel_name=name,
    )
