"""The engine's compiled programs: each step of the round, at a short list of sizes.

Every array in a call costs the host a few microseconds, and a model has hundreds. So weights and
state are kept as flat lists, each step gets only those that it uses, and results come back packed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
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
from eaglejax.decode.round import RoundOutput, extend, propose, verify
from eaglejax.decode.setup import initial_state
from eaglejax.decode.state import Models, RoundSettings, Sequences, State
from eaglejax.draft.tree import Tree
from eaglejax.engine.weights import return_freed_memory, runs_natively
from eaglejax.kvcache.specs import PoolSizes


class StepOutput(NamedTuple):
    """A `RoundOutput`, packed so that one transfer brings what every request needs."""

    # Starts, emitted, accepted and drafted; then tokens, ranks and the bits of the logprobs.
    rows: Int32[Array, "7 rows"]
    top_ids: Int32[Array, "tokens alternatives"]
    top_logprobs: Float[Array, "tokens alternatives"]

    @classmethod
    def of(cls, output: RoundOutput) -> "StepOutput":
        sampled = output.sampled
        counts = output.starts, output.emitted, output.accepted, output.drafted
        logprob_bits = jax.lax.bitcast_convert_type(sampled.logprobs, jnp.int32)
        rows = *counts, sampled.tokens, sampled.ranks, logprob_bits
        width = max(map(len, rows))
        packed = jnp.stack([jnp.pad(row, (0, width - len(row))).astype(jnp.int32) for row in rows])
        return cls(packed, sampled.top_ids, sampled.top_logprobs)


@dataclass(frozen=True, eq=False)
class Step:
    """A function `(models, state, *inputs, settings) -> (state, result)`, and what it uses."""

    name: str  # in the compile cache, and in a profile
    function: Callable[..., tuple[Any, Any]]
    models: Callable[[Models], Models | None] = lambda models: models
    writes: Callable[[State], Any] = lambda state: state  # this part of the state is donated
    reads: Callable[[State], Any] = lambda state: ()  # and this part is only read
    pack: Callable[[Any], Any] = lambda result: result


@jax.tree_util.register_static
@dataclass(frozen=True)
class StateShape:
    sequences: int
    sizes: PoolSizes


def _init_state(
    models: Models, _: None, shape: StateShape, vacant: Sequences, settings: RoundSettings
) -> tuple[None, tuple[State, Tree]]:
    """Make a state whose rows are all `vacant`, and the trees of a step with no drafts."""
    rows = jax.tree.map(lambda one: jnp.broadcast_to(one, (shape.sequences, *one.shape)), vacant)
    state = initial_state(models, rows, shape.sizes)
    if runs_natively(models):
        state = replace(state, cache=lazy_zeros_like(state.cache))
    return None, (state, Tree.roots(shape.sequences, settings.largest.size))


def _add_request(
    models: None, state: State, row: Any, new: Sequences, settings: RoundSettings
) -> tuple[State, None]:
    sequences = jax.tree.map(lambda rows, value: rows.at[row].set(value), state.sequences, new)
    return replace(state, sequences=sequences), None


def _for_drafter(models: Models) -> Models:
    """Drop the target's layers. A drafter uses only its embedding and output layer."""
    return replace(models, target=models.target.without_layers())


def _read_by_propose(state: State) -> Any:
    rows = state.sequences
    return rows.tokens, rows.lengths, rows.finished, rows.sampler, state.drafter_state


PROPOSE = Step("propose", propose, _for_drafter, lambda s: s.cache.draft_part(), _read_by_propose)
VERIFY = Step("verify", verify, pack=StepOutput.of)
INIT_STATE = Step("init_state", _init_state)
ADD_REQUEST = Step("add_request", _add_request, lambda _: None, lambda state: state.sequences)
# The two halves of VERIFY, which run apart when a model is eager.
VERIFY_ONLY = Step(
    "verify_only",
    partial(verify, extend_drafter=False),
    pack=lambda output: (StepOutput.of(output), output.committed),
)
EXTEND = Step("extend", lambda *arguments: (extend(*arguments), None), _for_drafter)
STEPS = PROPOSE, VERIFY, INIT_STATE, ADD_REQUEST, VERIFY_ONLY, EXTEND


class FlatState:
    """A `State` held as a list of arrays, since rebuilding the pytree each step adds latency."""

    def __init__(self, state: State | None) -> None:
        self.structure: Any
        self.leaves, self.structure = jax.tree.flatten(state)
        numbered = jax.tree.unflatten(self.structure, range(len(self.leaves)))
        # For a step, the indices of the leaves that it writes, and of those that it only reads.
        self.indices = cache(
            lambda step: [jax.tree.leaves(part(numbered)) for part in (step.writes, step.reads)]
        )

    def unflatten(self) -> State:
        return jax.tree.unflatten(self.structure, self.leaves)

    def arguments(self, step: Step) -> list[list[Any]]:
        return [[self.leaves[i] for i in part] for part in self.indices(step)]

    def update(self, step: Step, written: list[Any]) -> None:
        for i, array in zip(self.indices(step)[0], written, strict=True):
            self.leaves[i] = array


def jit_step(
    step: Step,
    models: Models,
    settings: RoundSettings,
    state: FlatState,
    platform: str | None = None,
) -> Any:
    """Jit a step as a function of its weights, `state.arguments(step)` and its other inputs.

    The function returns the leaves that it wrote, and the step's packed result.
    """
    _, rebuild = distinct_arrays(step.models(models))
    structure, (written, read) = state.structure, state.indices(step)

    def program(weights: list, donated: list, others: list, *inputs: Any) -> tuple[list, Any]:
        given = dict(zip(written + read, donated + others, strict=True))
        # A leaf that the step does not use is None.
        before = jax.tree.unflatten(structure, map(given.get, range(structure.num_leaves)))
        after, result = step.function(rebuild(weights), before, *inputs, settings)
        leaves = structure.flatten_up_to(after)
        return [leaves[i] for i in written], step.pack(result)

    program.__name__ = step.name
    return jax.jit(
        program,
        donate_argnums=1,
        keep_unused=step
        is INIT_STATE,  # it reads no weight, but its results belong on their devices
        compiler_options=step_options(platform or _device(models).platform, settings.graph_loops),
    )


def lower(
    step: Step,
    models: Models,
    settings: RoundSettings,
    state: FlatState,
    *inputs: Any,
    platform: str | None = None,
) -> jax.stages.Lowered:
    """Lower a step as the engine would, for any platform. Any array may be only a shape."""
    jitted = jit_step(step, models, settings, state, platform)
    traced = jitted.trace(step_weights(step, models), *state.arguments(step), *inputs)
    return traced.lower(lowering_platforms=(platform,) if platform else None)


def step_weights(step: Step, models: Models) -> list[Any]:
    return distinct_arrays(step.models(models))[0]


def key_of(step: Step, size: int, models: Models, settings: RoundSettings, inputs: tuple) -> Key:
    """Make a step's compile cache key. It holds both models whole: neither determines the other."""
    used = {} if step is ADD_REQUEST else vars(models)
    return describe(size=size, **used, settings=settings, inputs=inputs)


class Programs:
    """Runs steps on one pair of models, compiling or loading each size when it is first needed."""

    def __init__(self, models: Models, settings: RoundSettings, eager: Eager = COMPILED) -> None:
        self._hold(models)
        self._settings = settings
        self._cache = CompileCache(_device(self._models), minor=(INIT_STATE.name, ADD_REQUEST.name))
        chosen = {VERIFY_ONLY: eager.target, PROPOSE: eager.drafter, EXTEND: eager.drafter}
        self._eager = {step for step, is_eager in chosen.items() if is_eager}
        self._compiled: dict[tuple[Step, int], jax.stages.Compiled] = {}

    def __len__(self) -> int:
        return len(self._compiled)

    def run(self, step: Step, size: int, state: FlatState, *inputs: Any) -> Any:
        """Dispatch a step, update `state`, and return the result, which may not be ready yet."""
        if step is VERIFY and self._eager:
            output, committed = self.run(VERIFY_ONLY, size, state, *inputs)
            self.run(EXTEND, size, state, inputs[0], committed)
            return output
        if step in self._eager:
            return self._run_eagerly(step, state, inputs)
        if (step, size) not in self._compiled:
            self._keep(step, size, self._cache.program(*self._source(step, size, state, inputs)))
        program = self._compiled[step, size]
        written, result = program(self._weights[step], *state.arguments(step), *inputs)
        state.update(step, written)
        return result

    def prepare(
        self, step: Step, size: int, state: FlatState, *inputs: Any
    ) -> jax.stages.Compiled | None:
        """Compile what `run` would, as far as that is known without running anything."""
        step = VERIFY_ONLY if step is VERIFY and self._eager else step
        if step not in self._eager and (step, size) not in self._compiled:
            self._keep(step, size, self._cache.program(*self._source(step, size, state, inputs)))
        return self._compiled.get((step, size))

    def replace_weights(self, models: Models) -> None:
        """Switch to models of the same shapes, on the same devices."""
        pairs = zip(jax.tree.leaves(self._models), jax.tree.leaves(models), strict=True)
        if any(old.dtype != new.dtype for old, new in pairs):
            self._compiled.clear()
        self._hold(models)

    def close(self) -> None:
        del self._models, self._weights
        self._compiled.clear()

    def _source(
        self, step: Step, size: int, state: FlatState, inputs: tuple
    ) -> tuple[str, Key, Callable[[], jax.stages.Lowered]]:
        """Return what the compile cache needs: a program's name, its key and a way to lower it."""
        whole = state.unflatten()
        used = step.writes(whole), step.reads(whole), *inputs
        jitted = jit_step(step, self._models, self._settings, state)
        lowering = partial(jitted.lower, self._weights[step], *state.arguments(step), *inputs)
        return step.name, key_of(step, size, self._models, self._settings, used), lowering

    def _keep(self, step: Step, size: int, program: jax.stages.Compiled) -> None:
        self._compiled[step, size] = program
        return_freed_memory()

    def _run_eagerly(self, step: Step, state: FlatState, inputs: tuple) -> Any:
        with jax.disable_jit():
            arguments = state.unflatten(), *jax.device_put(inputs), self._settings
            after, result = step.function(self._models, *arguments)
            state.leaves = jax.tree.leaves(after)
            return step.pack(result)

    def _hold(self, models: Models) -> None:
        arrays, rebuild = distinct_arrays(models)
        self._models = rebuild(list(map(_pinned, arrays)))
        self._weights = {step: step_weights(step, self._models) for step in STEPS}


def _device(models: Models) -> Any:
    sharding = jax.tree.leaves(models)[0].sharding
    return next(iter(sharding.device_set)) if sharding else jax.devices()[0]


def _pinned(weight: Any) -> jax.Array:
    """Commit a weight to its device, or a program would copy it to the thread's default device."""
    array = jax.device_put(weight)
    return jax.device_put(array, array.sharding)
