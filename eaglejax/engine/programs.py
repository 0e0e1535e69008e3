"""The engine's steps, each compiled or loaded for a short list of sizes when first needed."""

from functools import partial
from typing import Any

import jax

from eaglejax.compile.cache import CompileCache
from eaglejax.compile.environment import step_options
from eaglejax.compile.key import describe
from eaglejax.compile.store import Key
from eaglejax.config import COMPILED, Eager
from eaglejax.cpu.panels import distinct_arrays
from eaglejax.decode.state import Models, RoundSettings
from eaglejax.engine.flat import Flat, call_flat, whole
from eaglejax.engine.steps import (
    REGIONS,
    Step,
    blank,
    check,
    draft,
    extend,
    models_for,
    seat,
    verify,
)
from eaglejax.engine.weights import return_freed_memory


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
