"""Time the host's dispatch of a round, against an empty call that takes the same arrays.

    python -m benchmarks.dispatch

On a CPU, the weights flush the caches in every round, so each timing follows such a flush. Times
are the calling thread's CPU time, since the device's threads start work before it is done.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from eaglejax import LLM, SamplingParams
from eaglejax.engine.programs import FlatState, step_weights
from eaglejax.engine.scheduler_output import SchedulerOutput
from eaglejax.engine.steps import ROUND
from eaglejax.presets import DEFAULT_MODEL

SWEEP_BYTES = 128 * 2**20
CONTEXT, TOKENS = 256, 300


def cold_call(call: Callable[[], Any], sweep: np.ndarray) -> tuple[Any, float]:
    """Time a call just after writing to `sweep`, which flushes the CPU's caches."""
    sweep += 1
    start = time.thread_time()
    result = call()
    seconds = time.thread_time() - start
    return jax.block_until_ready(result), seconds


def main() -> None:
    llm, sweep = LLM(DEFAULT_MODEL), np.zeros(SWEEP_BYTES // 8, np.int64)
    engine, empty = llm._engine, jax.jit(lambda arrays: 0, keep_unused=True)
    runner, tree = engine.runner, engine.loaded.trees[-1]
    copies = map(jax.numpy.array, jax.tree.leaves(FlatState(runner.buffers).arguments(ROUND)))
    arrays = (*step_weights(ROUND, engine.loaded.models), *copies)
    dispatch, rounds, empties = runner.dispatch, [], []

    def timed(step: SchedulerOutput, *others: Any) -> Any:
        output, seconds = cold_call(partial(dispatch, step, *others), sweep)
        if step.scheduled and step.only_decodes:
            rounds.append(seconds)
            empties.append(cold_call(partial(empty, arrays), sweep)[1])
        return output

    prompt = {"prompt_token_ids": list(range(CONTEXT))}
    with (
        patch.object(runner, "dispatch", timed),
        patch.object(engine.policy, "choose", lambda *_, **__: tree),
    ):
        llm.generate(prompt, SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True))
    ours, floor = statistics.median(rounds), statistics.median(empties)
    print(f"A round takes {len(arrays)} arrays")
    print(f"Medians of {len(rounds)}: a round's dispatch {ours * 1e3:.3f} ms, ", end="")
    print(f"an empty call {floor * 1e3:.3f} ms, ratio {ours / floor:.2f}")


if __name__ == "__main__":
    main()
