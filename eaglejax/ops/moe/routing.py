"""Choosing each token's experts, and their weights, from a router's logits.

Hopper has one kernel for all of it, in `pallas/moe_mosaic.py`. Other devices run the reference.
Among equal scores the lowest expert comes first, as in `lax.top_k`.
"""

import importlib
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from eaglejax.mesh import is_unsharded
from eaglejax.ops import dispatch, selftest
from eaglejax.ops.add_norm import THREADS
from eaglejax.ops.matmul import streaming
from eaglejax.ops.moe.hopper import ROUTING_KERNELS
from eaglejax.ops.moe.ranks import top_indices

Scores = Float32[Array, "*tokens experts"]
Bias = Float32[Array, "experts"]
Hidden = Float[Array, "*tokens hidden"]

LANES = 32  # of a warp, which share a token's experts equally


class Rule(NamedTuple):
    """How a router chooses. `ExpertsConfig` explains the fields."""

    chosen: int
    normalise: bool = True
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1


class Routes(NamedTuple):
    experts: Int32[Array, "*tokens chosen"]  # for padding, the number of experts: none
    weights: Float[Array, "*tokens chosen"]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def route(rule: Rule, x: Hidden, logits: Scores, bias: Bias | None = None) -> Routes:
    """Route tokens by a softmax, or by sigmoids if there is a `bias`, which steers only the choice.

    Padding is a row of zeros in `x`. Any expert would give zeros for it, so it is routed to none.
    """
    if not is_unsharded((x, logits)):
        return _reference(x, logits, bias, rule=rule)
    operands = x, logits, *([] if bias is None else [bias])
    return Routes(*_primitive.bind(*operands, rule=rule))


@route.defjvp
def _jvp(rule: Rule, primals: tuple, tangents: tuple) -> tuple[Routes, Routes]:
    return jax.jvp(partial(_reference, rule=rule), primals, tangents)


def _reference(x: Hidden, logits: Scores, bias: Bias | None = None, *, rule: Rule) -> Routes:
    scores = jax.nn.softmax(logits) if bias is None else jax.nn.sigmoid(logits)
    priority = scores if bias is None else scores + bias
    if rule.chosen_groups < rule.groups:
        priority = _within_best_groups(priority, rule.groups, rule.chosen_groups)
    experts = top_indices(priority, rule.chosen)
    weights = jnp.take_along_axis(scores, experts, axis=-1)
    if rule.normalise:
        weights /= weights.sum(-1, keepdims=True) + 1e-20  # every sigmoid may underflow
    is_real = (x != 0).any(-1, keepdims=True)
    return Routes(jnp.where(is_real, experts, logits.shape[-1]), weights * rule.scale)


def _within_best_groups(priority: Scores, groups: int, chosen: int) -> Scores:
    """Mask the experts outside the best groups. A group scores the sum of its two best experts."""
    grouped = priority.reshape(*priority.shape[:-1], groups, -1)
    best = top_indices(jnp.take_along_axis(grouped, top_indices(grouped, 2), -1).sum(-1), chosen)
    is_best = (best[..., None] == jnp.arange(groups)).any(-2)
    return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(priority.shape)


def _on_cuda(x: Hidden, logits: Scores, bias: Bias | None = None, *, rule: Rule) -> Routes:
    hidden, experts = x.shape[-1], logits.shape[-1]
    fits = x.size and hidden % THREADS == 0 and experts % LANES == 0
    if fits and not streaming.missing_kernel_reason():
        case = Case(rule, hidden, experts, bias is not None, x.dtype.name)
        if not (failure := selftest.case_failure("the routing kernel", case, "cuda")):
            return _kernel(x, logits, bias, rule=rule)
        dispatch.warn_once(f"tokens are routed in XLA: {failure}")
    return _reference(x, logits, bias, rule=rule)


def _kernel(x: Hidden, logits: Scores, bias: Bias | None, **settings: Any) -> Routes:
    rows = (each.reshape(-1, each.shape[-1]) for each in (x, logits))
    routes = importlib.import_module(ROUTING_KERNELS).route(*rows, bias, **settings)
    return Routes(*(each.reshape(*x.shape[:-1], -1) for each in routes))


class Case(NamedTuple):
    """The self-test's tokens: random ones, one whose logits often tie, and one of padding."""

    rule: Rule
    hidden: int
    experts: int
    has_bias: bool
    dtype: str

    def arguments(self) -> tuple:
        random = np.random.default_rng(0)
        logits = random.normal(size=(7, self.experts)).astype(np.float32)
        x = random.normal(size=(7, self.hidden)).astype(self.dtype)
        logits[0], x[1] = logits[0] > 0, 0
        bias = random.integers(2, size=self.experts).astype(np.float32) / 8
        return logits, x, bias if self.has_bias else None

    def kernel(self, logits: Scores, x: Hidden, bias: Bias | None, interpret: Any = None) -> Array:
        return jnp.stack(_kernel(x, logits, bias, rule=self.rule, interpret=interpret))

    def reference(self, logits: Scores, x: Hidden, bias: Bias | None) -> Array:
        return jnp.stack(_reference(x, logits, bias, rule=self.rule))


def _results(x: Any, logits: Any, *_: Any, rule: Rule) -> list[Any]:
    weights = logits.update(shape=(*logits.shape[:-1], rule.chosen), weak_type=False)
    return [weights.update(dtype=jnp.dtype(jnp.int32)), weights]


_primitive = dispatch.kernel_primitive("route", _results, _reference, {"cuda": _on_cuda}, True)
