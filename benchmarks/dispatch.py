"""Time the host's dispatch of a round, against two empty calls that take the same arrays.

    python -m benchmarks.dispatch

On a CPU, the weights flush the caches in every round, so each timing follows such a flush. Times
are the calling thread's CPU time, since the device's threads start work before it is done.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from benchmarks.device.harness import STEPS, Decoder
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from eaglejax.engine.programs import FlatState, Step, step_weights
from eaglejax.engine.scheduler_output import SchedulerOutput
from eaglejax.presets import DEFAULT_MODEL
from eaglejax.progress import progress_bar

SWEEP_BYTES = 128 * 2**20
CONTEXT, SEQUENCES = 256, 15


def arrays_by_region(
    decoder: Decoder, schedule: SchedulerOutput
) -> dict[str, tuple[jax.Array, ...]]:
    """Return each step's weights and copies of its other inputs, all on the device already."""
    programs, found = decoder.runner.programs, {}
    run = programs.run

    def watched(step: Step, size: int, state: FlatState, *inputs: Any) -> Any:
        copies = map(jax.numpy.array, jax.tree.leaves((state.arguments(step), inputs)))
        found[step.name] = (*step_weights(step, decoder.models), *copies)
        return run(step, size, state, *inputs)

    with patch.object(programs, "run", watched):
        jax.block_until_ready(decoder.runner.dispatch(schedule))
    return found


def cold_seconds(call: Callable[[], object], sweep: np.ndarray) -> float:
    """Time a call just after writing to `sweep`, which flushes the CPU's caches."""
    sweep += 1
    start = time.thread_time()
    result = call()
    seconds = time.thread_time() - start
    jax.block_until_ready(result)
    return seconds


def main() -> None:
    loaded = load_models(EngineArgs(DEFAULT_MODEL))
    tree, sweep = loaded.trees[-1], np.zeros(SWEEP_BYTES // 8, np.int64)
    decoder = Decoder(loaded, tree, CONTEXT)
    regions = arrays_by_region(decoder, decoder.start(1, tree))
    empty = jax.jit(lambda arrays: 0, keep_unused=True)

    def call_empties() -> object:
        return [empty(arrays) for arrays in regions.values()]

    call_empties()
    ours, empties = [], []
    with progress_bar() as bar:
        for _ in bar.track(range(SEQUENCES), description="Timing"):
            step = decoder.start(1, tree)
            for _ in range(STEPS):
                ours.append(cold_seconds(lambda step=step: decoder.runner.dispatch(step), sweep))
                empties.append(cold_seconds(call_empties, sweep))
    dispatch, floor = statistics.median(ours), statistics.median(empties)
    print(", ".join(f"{name} takes {len(arrays)} arrays" for name, arrays in regions.items()))
    print(f"Medians of {len(ours)}: a round's dispatch {dispatch * 1e3:.3f} ms, ", end="")
    print(f"two empty calls {floor * 1e3:.3f} ms, ratio {dispatch / floor:.2f}")


if __name__ == "__main__":
    main()
