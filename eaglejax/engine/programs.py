"""The device's state as the host holds it from round to round: a list of arrays.

Python runs slowly once a round has swept the caches, so `State` is not rebuilt after each step.

The round's functions as the engine calls them, with as few arrays in and out as will do.

Each array costs the host a few microseconds a call, and a model has hundreds. The second argument
of each step is donated.

The engine's steps, each compiled or loaded for a short list of sizes when first needed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from eaglejax.compile.cache import CompileCache
from eaglejax.compile.key import describe, step_options
from eaglejax.compile.store import Key
from eaglejax.config import COMPILED, Eager
from eaglejax.cpu.native import lazy_zeros_like
from eaglejax.cpu.prepack import distinct_arrays
from eaglejax.decode import round as rounds
from eaglejax.decode.round import draft, extend
from eaglejax.decode.state import Models, RoundSettings, Sequences, State, VerifyPlan
from eaglejax.draft.base import Committed
from eaglejax.draft.tree import Tree
from eaglejax.engine.weights import return_freed_memory, runs_natively
from eaglejax.kvcache.paged import PageTables
from eaglejax.kvcache.specs import PoolSizes


@jax.tree_util.register_dataclass
@dataclass(slots=True)
class Flat:
    """Stands for a pytree among a step's arguments."""

    leaves: list[Any]
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Flat":
        return cls(*jax.tree.flatten(tree))


def whole(argument: Any) -> Any:
    if isinstance(argument, Flat):
        return jax.tree.unflatten(argument.structure, argument.leaves)
    return argument


def call_flat(step: Callable[..., Any], models: Any, donated: Any, *others: Any) -> Any:
    """A step's first result replaces what was donated. If that was flat, it is just the leaves."""
    results = step(models, whole(donated), *map(whole, others))
    if not isinstance(donated, Flat):
        return results
    return jax.tree.leaves(results[0]), *results[1:]


class FlatState:
    def __init__(self, state: State) -> None:
        self.all = Flat.of(state)
        # A `State` that holds, in place of each array, its index in the list.
        places = whole(Flat(list(range(len(self.all.leaves))), self.all.structure))
        drafting = places.cache.draft_part(), places.sequences.texts, places.carry
        self._drafting = list(map(Flat.of, drafting))

    def for_drafting(self) -> list[Flat]:
        """The cache, texts and carry that `draft` takes."""
        array_at = self.all.leaves.__getitem__
        return [Flat(list(map(array_at, part.leaves)), part.structure) for part in self._drafting]

    def keep_drafted(self, pools: list[Array]) -> None:
        for place, pool in zip(self._drafting[0].leaves, pools, strict=True):
            self.all.leaves[place] = pool


Step = Callable[..., Any]


@jax.tree_util.register_static
@dataclass(frozen=True)
class StateShape:
    sequences: int
    sizes: PoolSizes


class StepOutput(NamedTuple):
    """An `RoundOutput`, packed so that one transfer brings what every request needs."""

    # Starts, emitted, accepted and drafted; then tokens, ranks and logprobs' bits.
    rows: Int32[Array, "7 rows"]
    top_ids: Int32[Array, "tokens alternatives"]
    top_logprobs: Float[Array, "tokens alternatives"]


def blank(
    models: Models, room: StateShape, vacant: Sequences, settings: RoundSettings
) -> tuple[State, Tree]:
    """A state with nothing in it, made where the weights are, and trees with nothing drafted."""
    cache = models.empty_cache(room.sizes)
    state = State(
        jax.tree.map(lambda one: jnp.broadcast_to(one, (room.sequences, *one.shape)), vacant),
        lazy_zeros_like(cache) if runs_natively(models) else cache,
        models.drafter.empty_state(room.sequences),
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
) -> tuple[State, StepOutput, Committed]:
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
    return state, StepOutput(packed, choices.top_ids, choices.top_logprobs), committed


def check(
    models: Models,
    state: State,
    tables: PageTables,
    tree: Tree,
    plan: VerifyPlan,
    settings: RoundSettings,
) -> tuple[State, StepOutput]:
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


def lower(
    step: Step, models: Models, settings: RoundSettings, *inputs: Any, platform: str | None = None
) -> jax.stages.Lowered:
    """A step as the engine runs it. Any array may be a `jax.ShapeDtypeStruct`.

    The program takes the distinct arrays of `models_for(step, models)` as one list, then `inputs`.
    """
    weights, rebuild = distinct_arrays(models_for(step, models))

    def region(weights: list, donated: Any, *others: Any) -> Any:
        return call_flat(step, rebuild(weights), donated, *others, settings)

    region.__name__ = REGIONS[step]
    jitted = jax.jit(
        region,
        donate_argnums=1,
        keep_unused=step is blank,  # it reads no weight, but its results belong on their devices
        compiler_options=step_options(platform or _device(models).platform, settings.graph_loops),
    )
    traced = jitted.trace(weights, *inputs)
    return traced.lower(lowering_platforms=(platform,) if platform else None)


def key_of(step: Step, size: int, models: Models, settings: RoundSettings, inputs: tuple) -> Key:
    """All that `lower` reads. Both models are in it whole: neither determines the other."""
    used = {} if step is seat else vars(models)
    return describe(size=size, **used, settings=settings, inputs=tuple(map(whole, inputs)))


class Programs:
    """Holds the weights flat, because walking Flax modules on every call is slow."""

    def __init__(self, models: Models, settings: RoundSettings, eager: Eager = COMPILED) -> None:
        self._hold(models)
        self._settings = settings
        self._cache = CompileCache(_device(self._models), minor=(REGIONS[blank], REGIONS[seat]))
        chosen = {verify: eager.target, draft: eager.drafter, extend: eager.drafter}
        self._eager = {step for step, is_eager in chosen.items() if is_eager}
        self._compiled: dict[tuple[Step, int], jax.stages.Compiled] = {}

    def __len__(self) -> int:
        return len(self._compiled)

    def replace_weights(self, models: Models) -> None:
        """They must be of the same shapes, and on the same devices."""
        pairs = zip(jax.tree.leaves(self._models), jax.tree.leaves(models), strict=True)
        if any(old.dtype != new.dtype for old, new in pairs):
            self._compiled.clear()
        self._hold(models)

    def close(self) -> None:
        del self._models, self._weights
        self._compiled.clear()

    def run(self, step: Step, size: int, *inputs: Any) -> Any:
        """Returns at once, with results that are still being computed."""
        if step is check and self._eager:  # its two halves, each in its own way
            leaves, report, committed = self.run(verify, size, *inputs)
            state = whole(Flat(leaves, inputs[0].structure))
            return jax.tree.leaves(self.run(extend, size, state, inputs[1], committed)), report
        if step in self._eager:
            with jax.disable_jit():
                return call_flat(step, self._models, *jax.device_put(inputs), self._settings)
        return self._program(step, size, inputs)(self._weights[step], *inputs)

    def prepare(self, step: Step, size: int, *inputs: Any) -> jax.stages.Compiled | None:
        """Compile what `run` would, as far as that is known without running anything."""
        step = verify if step is check and self._eager else step
        return None if step in self._eager else self._program(step, size, inputs)

    def _program(self, step: Step, size: int, inputs: tuple) -> jax.stages.Compiled:
        if (step, size) not in self._compiled:
            key = key_of(step, size, self._models, self._settings, inputs)
            lowering = partial(lower, step, self._models, self._settings, *inputs)
            self._compiled[step, size] = self._cache.program(REGIONS[step], key, lowering)
            return_freed_memory()
        return self._compiled[step, size]

    def _hold(self, models: Models) -> None:
        arrays, rebuild = distinct_arrays(models)
        self._models = pinned = rebuild(list(map(_pinned, arrays)))
        self._weights = {step: distinct_arrays(models_for(step, pinned))[0] for step in REGIONS}


def _device(models: Models) -> Any:
    sharding = jax.tree.leaves(models)[0].sharding
    return next(iter(sharding.device_set)) if sharding else jax.devices()[0]


def _pinned(weight: Any) -> jax.Array:
    """Otherwise a program would run on the calling thread's default device, and copy the weight."""
    array = jax.device_put(weight)
    return jax.device_put(array, array.sharding)
