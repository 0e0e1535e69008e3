"""The round's functions as the engine calls them, with as few arrays in and out as will do.

Each array costs the host a few microseconds a call, and a model has hundreds. The second argument
of each step is donated.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from eaglejax.cpu.zeros import lazy_zeros_like
from eaglejax.decode import round as rounds
from eaglejax.decode.round import draft, extend
from eaglejax.decode.state import Models, RoundSettings, Sequences, State, VerifyPlan
from eaglejax.draft.protocol import Committed
from eaglejax.draft.tree import Tree
from eaglejax.engine.panels import runs_natively
from eaglejax.kvcache.paged import PageTables
from eaglejax.kvcache.sizes import PoolSizes

Step = Callable[..., Any]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Room:
    sequences: int
    sizes: PoolSizes


class Report(NamedTuple):
    """An `Outcome`, packed so that one transfer brings what every request needs."""

    # Starts, emitted, accepted and drafted; then tokens, ranks and logprobs' bits.
    rows: Int32[Array, "7 rows"]
    top_ids: Int32[Array, "tokens alternatives"]
    top_logprobs: Float[Array, "tokens alternatives"]


def blank(
    models: Models, room: Room, vacant: Sequences, settings: RoundSettings
) -> tuple[State, Tree]:
    """A state with nothing in it, made where the weights are, and trees with nothing drafted."""
    cache = models.empty_cache(room.sizes)
    state = State(
        jax.tree.map(lambda one: jnp.broadcast_to(one, (room.sequences, *one.shape)), vacant),
        lazy_zeros_like(cache) if runs_natively(models) else cache,
        models.drafter.empty_carry(room.sequences),
    )
    return state, Tree.roots(room.sequences, settings.largest.size)


def seat(
    models: None, sequences: Sequences, row: Any, one: Sequences, settings: RoundSettings
) -> Sequences:
    return jax.tree.map(lambda rows, value: rows.at[row].set(value), sequences, one)


def verify(
    models: Models,
    state: State,
    tables: PageTables,
    tree: Tree,
    plan: VerifyPlan,
    settings: RoundSettings,
) -> tuple[State, Report, Committed]:
    state, outcome, committed = rounds.verify(models, state, tables, tree, plan, settings)
    choices = outcome.choices
    logprob_bits = jax.lax.bitcast_convert_type(choices.logprobs, jnp.int32)
    rows = (
        outcome.starts,
        outcome.emitted,
        outcome.accepted,
        outcome.drafted,
        choices.tokens,
        choices.ranks,
        logprob_bits,
    )
    width = max(map(len, rows))
    packed = jnp.stack([jnp.pad(row, (0, width - len(row))).astype(jnp.int32) for row in rows])
    return state, Report(packed, choices.top_ids, choices.top_logprobs), committed


def check(
    models: Models,
    state: State,
    tables: PageTables,
    tree: Tree,
    plan: VerifyPlan,
    settings: RoundSettings,
) -> tuple[State, Report]:
    """`verify` and `extend` as one program. They run apart only when a model is eager."""
    state, report, committed = verify(models, state, tables, tree, plan, settings)
    return extend(models, state, tables, committed, settings), report


# What each step is called in the compile cache, and in a profile.
REGIONS: dict[Step, str] = {
    blank: "blank",
    seat: "seat",
    draft: "propose",
    check: "verify",
    verify: "verify_only",
    extend: "extend",
}


def models_for(step: Step, models: Models) -> Models | None:
    """A drafter borrows the target's embedding and output layer, but runs none of its layers."""
    if step in (draft, extend):
        return replace(models, target=models.target.without_layers())
    return None if step is seat else models
