"""The engine's compiled programs: each step of the round, at a short list of sizes.

Every array in a call costs the host a few microseconds, and a model has hundreds. So weights and
buffers are kept as flat lists, and each step gets only those that it uses.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax

from eaglejax.compile.cache import CompileCache
from eaglejax.compile.key import describe, step_options
from eaglejax.compile.store import Key
from eaglejax.config import COMPILED, Eager
from eaglejax.cpu.prepack import distinct_arrays
from eaglejax.decode.state import Models, RoundSettings
from eaglejax.engine.buffers import Buffers
from eaglejax.engine.inputs import Size
from eaglejax.engine.steps import (
    EXTEND,
    INIT_STATE,
    PROPOSE,
    STEPS,
    TRANSFERS,
    VERIFY,
    VERIFY_ONLY,
    Step,
)
from eaglejax.engine.weights import return_freed_memory


class FlatState:
    """`Buffers` held as a list of arrays, since rebuilding the pytree each step adds latency."""

    def __init__(self, buffers: Buffers | None) -> None:
        self.structure: Any
        self.leaves, self.structure = jax.tree.flatten(buffers)
        numbered = jax.tree.unflatten(self.structure, range(len(self.leaves)))
        # For a step, the indices of the leaves that it writes, and of those that it only reads.
        self.indices = cache(
            lambda step: [jax.tree.leaves(part(numbered)) for part in (step.writes, step.reads)]
        )

    def unflatten(self) -> Buffers:
        return jax.tree.unflatten(self.structure, self.leaves)

    def arguments(self, step: Step) -> list[list[Any]]:
        return [[self.leaves[i] for i in part] for part in self.indices(step)]

    def update(self, step: Step, written: list[Any]) -> None:
        for i, array in zip(self.indices(step)[0], written, strict=True):
            self.leaves[i] = array


def lower(
    step: Step,
    size: Size,
    models: Models,
    settings: RoundSettings,
    state: FlatState,
    *inputs: Any,
    platform: str | None = None,
) -> jax.stages.Lowered:
    """Lower a step, for any platform. Any array may be only a shape.

    The program takes the step's weights, `state.arguments(step)` and `inputs`. It returns the
    leaves that it wrote, and the step's result.
    """
    weights, rebuild = distinct_arrays(step.models(models))
    structure, (written, read) = state.structure, state.indices(step)

    def program(weights: list, donated: list, others: list, *inputs: Any) -> tuple[list, Any]:
        given = dict(zip(written + read, donated + others, strict=True))
        # A leaf that the step does not use is None.
        before = jax.tree.unflatten(structure, map(given.get, range(structure.num_leaves)))
        after, result = step.function(rebuild(weights), before, size, settings, *inputs)
        leaves = structure.flatten_up_to(after)
        return [leaves[i] for i in written], result

    program.__name__ = step.name
    donated, others = state.arguments(step)
    options = step_options(platform or _device(models).platform, settings.graph_loops)
    jitted = jax.jit(
        program,
        donate_argnums=1,
        # With their shardings left open, XLA could give one buffer's memory to another.
        out_shardings=([_mesh_sharding(leaf) for leaf in donated], None),
        keep_unused=True,  # a buffer that is only overwritten must still be donated
        # Our options would make a CUDA graph of even one copy, whose arrays are new each time.
        compiler_options={} if step in TRANSFERS else options,
    )
    traced = jitted.trace(weights, donated, others, *inputs)
    return traced.lower(lowering_platforms=(platform,) if platform else None)


def step_weights(step: Step, models: Models) -> list[Any]:
    return distinct_arrays(step.models(models))[0]


def key_of(step: Step, size: Size, models: Models, settings: RoundSettings, inputs: tuple) -> Key:
    """Make a step's compile cache key. It holds both models whole: neither determines the other."""
    used = {} if step in TRANSFERS else vars(models)
    return describe(
        size=" x ".join(str(n) for n in size if n), **used, settings=settings, inputs=inputs
    )


class Programs:
    """Runs steps on one pair of models, compiling or loading each size when it is first needed."""

    def __init__(self, models: Models, settings: RoundSettings, eager: Eager = COMPILED) -> None:
        self._hold(models)
        self._settings = settings
        minor = (step.name for step in (INIT_STATE, *TRANSFERS))
        self._cache = CompileCache(_device(self._models), minor)
        chosen = {VERIFY_ONLY: eager.target, PROPOSE: eager.drafter, EXTEND: eager.drafter}
        self._eager = {step for step, is_eager in chosen.items() if is_eager}
        self._compiled: dict[tuple[Step, Size], jax.stages.Compiled] = {}

    def __len__(self) -> int:
        return len(self._compiled)

    def run(self, step: Step, size: Size, state: FlatState, *inputs: Any) -> Any:
        """Dispatch a step, update `state`, and return the result, which may not be ready yet."""
        if step is VERIFY and self._eager:
            return self.run(EXTEND, size, state, self.run(VERIFY_ONLY, size, state))
        if step in self._eager:
            return self._run_eagerly(step, size, state, inputs)
        if (step, size) not in self._compiled:
            self._keep(step, size, self._cache.program(*self._source(step, size, state, inputs)))
        program = self._compiled[step, size]
        written, result = program(self._weights[step], *state.arguments(step), *inputs)
        state.update(step, written)
        return result

    def prepare(
        self, step: Step, size: Size, state: FlatState, *inputs: Any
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
        self, step: Step, size: Size, state: FlatState, inputs: tuple
    ) -> tuple[str, Key, Callable[[], jax.stages.Lowered]]:
        """Return what the compile cache needs: a program's name, its key and a way to lower it."""
        whole = state.unflatten()
        used = step.writes(whole), step.reads(whole), *inputs
        lowering = partial(lower, step, size, self._models, self._settings, state, *inputs)
        return step.name, key_of(step, size, self._models, self._settings, used), lowering

    def _keep(self, step: Step, size: Size, program: jax.stages.Compiled) -> None:
        self._compiled[step, size] = program
        return_freed_memory()

    def _run_eagerly(self, step: Step, size: Size, state: FlatState, inputs: tuple) -> Any:
        with jax.disable_jit():
            arguments = state.unflatten(), size, self._settings, *inputs
            after, result = step.function(self._models, *arguments)
        # The compiled steps expect each buffer to keep its sharding.
        pairs = zip(state.leaves, jax.tree.leaves(after), strict=True)
        state.leaves = [
            old if new is old else jax.device_put(new, old.sharding) for old, new in pairs
        ]
        return result

    def _hold(self, models: Models) -> None:
        arrays, rebuild = distinct_arrays(models)
        self._models = rebuild(list(map(_pinned, arrays)))
        self._weights = {step: step_weights(step, self._models) for step in STEPS}


def _device(models: Models) -> Any:
    sharding = jax.tree.leaves(models)[0].sharding
    return next(iter(sharding.device_set)) if sharding else jax.devices()[0]


def _mesh_sharding(array: Any) -> jax.NamedSharding | None:
    return array.sharding if isinstance(array.sharding, jax.NamedSharding) else None


def _pinned(weight: Any) -> jax.Array:
    """Commit a weight to its device, or a program would copy it to the thread's default device."""
    array = jax.device_put(weight)
    return jax.device_put(array, array.sharding)
