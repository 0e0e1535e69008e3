"""A recurrent layer's two operations on its pool: the pass, and the commit of accepted paths.

Each is one kernel on Hopper, and plain JAX elsewhere. The choice is made when the program is
lowered, and a kernel is used only after it has passed its self-test.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from eaglejax.ops.attention import backends
from eaglejax.ops.dispatch import platform_primitive
from eaglejax.ops.recurrent import xla
from eaglejax.ops.recurrent.layout import HeadShape, Inputs, Outputs, Rows, States, Trace
from eaglejax.ops.recurrent.plan import CommitPlan, PassPlan
from eaglejax.ops.recurrent.selftest import kernel_module, kernels_work


class Pending(NamedTuple):
    """A layer's pool and its trees' trace, between a pass and its commit."""

    pool: States
    trace: Trace | None  # None if there was no room for a draft: the pool is up to date


def earlier_inputs(pool: States, inputs: Inputs, plan: PassPlan) -> Iterator[Inputs]:
    """Yield the convolution's inputs before each token, oldest first, along the token's path."""
    # A NaN row is lost anyway. Looking for one stops XLA from doing all layers' loads up front.
    recent = xla.load(pool.recent, jnp.where(jnp.isnan(inputs[:, 0, 0]), 0, plan.first_slots))
    for rows in plan.earlier.T[..., None, None]:
        earlier = inputs[jnp.maximum(rows[:, 0, 0], 0)]
        for back in range(1, recent.shape[2] + 1):
            earlier = jnp.where(rows == -back, recent[:, :, -back], earlier)
        yield earlier


@partial(jax.jit, static_argnames="backend")
def run_pass(
    pool: States, inputs: Inputs, rows: Rows, plan: PassPlan, backend: str
) -> tuple[Outputs, Pending]:
    """Return each token's output, zero for padding. A donated pool is updated in place."""
    arrays, tree = jax.tree.flatten((pool, inputs, rows, plan))
    *parts, outputs, updates = _pass.bind(*arrays, tree=tree, backend=backend)
    trace = Trace(inputs, rows.keys, rows.log_decay, updates) if plan.has_drafts else None
    if plan.traced is not None:
        trace = jax.tree.map(lambda part: part[plan.traced], trace)
    return jnp.where(plan.is_live[:, None, None, None], outputs, 0), Pending(States(*parts), trace)


@partial(jax.jit, static_argnames="backend")
def commit(layer: Pending, plan: CommitPlan, backend: str) -> States:
    """Return the pool, with each state advanced to the end of its accepted path."""
    arrays, tree = jax.tree.flatten((*layer, plan))
    return States(*_commit.bind(*arrays, tree=tree, backend=backend))


def _lower(operation: str, platform: str, *arrays: Array, tree: Any, backend: str) -> list[Array]:
    operands = tree.unflatten(arrays)
    function = getattr(xla, operation)
    is_wanted = backends.writes_in_mosaic(backend, platform)
    if is_wanted and kernels_work(HeadShape.of(operands[0]), platform):
        function = partial(getattr(kernel_module(), operation), interpret=platform == "cpu")
    return jax.tree.leaves(function(*operands))


def _primitive(operation: str, results: Any) -> Any:
    platforms = "cpu", *backends.PLATFORM_KERNELS
    return platform_primitive(
        f"delta_rule_{operation}",
        lambda *arrays, tree, backend: results(*tree.unflatten(arrays)),
        {platform: partial(_lower, operation, platform) for platform in platforms},
        multiple_results=True,
    )


_pass = _primitive("run_pass", lambda pool, _, rows, plan: [*pool, rows.values, rows.values])
_commit = _primitive("commit", lambda pool, *_: list(pool))
