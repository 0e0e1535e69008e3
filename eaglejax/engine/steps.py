"""The engine's steps: each is a function of its `Buffers`, with the parts of them that it uses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from eaglejax.decode.round import extend, propose, verify
from eaglejax.decode.state import Models, RoundSettings
from eaglejax.draft.base import Committed
from eaglejax.engine.buffers import Buffers, StepOutput
from eaglejax.engine.inputs import Size, StepInputs


@dataclass(frozen=True, eq=False)
class Step:
    """A function `(models, buffers, size, settings, *inputs) -> (buffers, result)`."""

    name: str  # in the compile cache, and in a profile
    function: Callable[..., tuple[Any, Any]]
    writes: Callable[[Buffers], Any]  # these buffers are donated
    reads: Callable[[Buffers], Any] = lambda buffers: ()  # and these are only read
    models: Callable[[Models], Models | None] = lambda models: models


def _propose(
    models: Models, buffers: Buffers, size: Size, settings: RoundSettings
) -> tuple[Buffers, None]:
    plan = buffers.draft_plan
    plan = replace(plan, rows=plan.rows[: size.drafting], sizes=plan.sizes[: size.drafting])
    with jax.named_scope("propose"):
        state, tree = propose(models, buffers.state, buffers.tables, plan, settings)
    return replace(buffers, state=state, tree=tree), None


def _verify(
    models: Models, buffers: Buffers, size: Size, settings: RoundSettings, extends: bool = True
) -> tuple[Buffers, Committed | StepOutput | None]:
    plan = replace(buffers.verify_plan, tokens=size.tokens, decoding=size.decoding)
    plan = replace(plan, allowed=buffers.allowed)
    state, tables, tree = buffers.state, buffers.tables, buffers.tree
    state, output = verify(models, state, tables, tree, plan, settings, extends)
    buffers = replace(buffers, state=state, output=buffers.output.holding(output))
    if not extends:
        return buffers, output.committed
    # A new array would change a CUDA graph. Elsewhere it saves the dispatch of COPY_OUTPUT.
    return buffers, None if settings.graph_loops else jax.tree.map(jnp.copy, buffers.output)


def _round(
    models: Models, buffers: Buffers, size: Size, settings: RoundSettings
) -> tuple[Buffers, Any]:
    buffers, _ = _propose(models, buffers, size, settings)
    return _verify(models, buffers, size, settings)


def _extend(
    models: Models, buffers: Buffers, size: Size, settings: RoundSettings, committed: Committed
) -> tuple[Buffers, None]:
    state = extend(models, buffers.state, buffers.tables, committed, settings)
    return replace(buffers, state=state), None


def _init_state(
    models: Models, _: None, size: Size, settings: RoundSettings, inputs: StepInputs
) -> tuple[None, Buffers]:
    return None, Buffers.empty(models, inputs)


def _for_drafter(models: Models) -> Models:
    """Drop the target's layers. A drafter uses only its embedding and output layer."""
    return replace(models, target=models.target.without_layers())


def _read_by_propose(buffers: Buffers) -> Any:
    state, rows = buffers.state, buffers.state.sequences
    own = rows.tokens, rows.lengths, rows.finished, rows.sampler, state.drafter_state
    return own, buffers.tables, buffers.draft_plan


def _copying_in(name: str, method: Callable[..., Buffers], writes: Callable) -> Step:
    """Make a step that writes the host's data to the buffers. It needs no weights."""

    def function(models: None, buffers: Buffers, size: Size, settings: Any, *inputs: Any) -> Any:
        return method(buffers, *inputs), None

    return Step(name, function, writes, models=lambda _: None)


PROPOSE = Step(
    "propose",
    _propose,
    writes=lambda b: (b.state.cache.draft_part(), b.tree),
    reads=_read_by_propose,
    models=_for_drafter,
)
VERIFY = Step(
    "verify",
    _verify,
    writes=lambda b: (b.state, b.output),
    reads=lambda b: (b.tables, b.verify_plan, b.tree, b.allowed),
)
ROUND = Step(
    "round",
    _round,
    writes=lambda b: (b.state, b.tree, b.output),
    reads=lambda b: (b.tables, b.draft_plan, b.verify_plan, b.allowed),
)
# The two halves of VERIFY, which run apart when a model is eager.
VERIFY_ONLY = replace(VERIFY, name="verify_only", function=partial(_verify, extends=False))
EXTEND = Step("extend", _extend, lambda b: b.state, lambda b: b.tables, _for_drafter)

INIT_STATE = Step("init_state", _init_state, writes=lambda _: ())
ADD_REQUEST = _copying_in(
    "add_request", Buffers.with_request, lambda b: (b.state.sequences, b.tables)
)
SET_PLANS = _copying_in(
    "set_plans",
    Buffers.with_plans,
    lambda b: (b.tables, b.draft_plan, b.verify_plan, b.tree.sizes, b.allowed.first_rows),
)
SET_TREES = _copying_in("set_trees", Buffers.with_trees, lambda b: (b.tree, b.allowed.first_rows))
SET_MASKS = _copying_in("set_masks", Buffers.with_masks, lambda b: b.allowed.bits)
# The host reads a step's output while the next one overwrites it, so it needs a copy.
COPY_OUTPUT = Step(
    "copy_output",
    lambda models, buffers, *_: (buffers, jax.tree.map(jnp.copy, buffers.output)),
    writes=lambda _: (),
    reads=lambda b: b.output,
    models=lambda _: None,
)

TRANSFERS = ADD_REQUEST, SET_PLANS, SET_TREES, SET_MASKS, COPY_OUTPUT
STEPS = PROPOSE, VERIFY, ROUND, VERIFY_ONLY, EXTEND, INIT_STATE, *TRANSFERS
