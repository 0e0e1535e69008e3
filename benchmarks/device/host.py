"""Measure the host's overhead in a small model's round: the engine against an on-device loop."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import jax

from benchmarks.device.harness import (
    STEPS,
    TREES,
    Decoder,
    engine_options,
    in_parallel,
    medians,
    random_models,
)
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.config import PLAIN
from eaglejax.decode.round import propose, verify
from eaglejax.decode.state import Models, State
from eaglejax.draft.tree import Tree
from eaglejax.engine.inputs import plan_key


def measure(sizes: Sizes) -> Iterator[Row]:
    loaded = random_models(sizes.small)
    plain = Decoder(loaded.plain(), PLAIN, sizes.context)
    decoders = plain, Decoder(loaded, TREES[32], sizes.context)
    in_parallel(job for each in decoders for job in each.compile_jobs([(1, each.largest)]))
    loops = in_parallel(partial(_loop_on_device, each) for each in decoders)
    for decoder, loop in zip(decoders, loops, strict=True):
        in_engine = partial(decoder.seconds_per_round, 1, decoder.largest)
        timers = {"engine": in_engine, "loop": loop, "host": partial(_seconds_to_dispatch, decoder)}
        engine, looped, dispatch = medians(timers).values()
        yield {
            "Nodes": decoder.largest.size,
            "Engine, ms": engine * 1e3,
            "Looped on the device, ms": looped * 1e3,
            "Host's share, %": 100 * (1 - looped / engine),
            "Dispatch, ms": dispatch * 1e3,
        }


def _seconds_to_dispatch(decoder: Decoder) -> float:
    """Time the host's own work for a round, most of which overlaps with the device's."""
    step, spent = decoder.start(1, decoder.largest), 0.0
    for _ in range(STEPS):
        start = time.perf_counter()
        report = decoder.runner.dispatch(step)
        spent += time.perf_counter() - start
        jax.block_until_ready(report)
    return spent / STEPS


def _loop_on_device(decoder: Decoder) -> Callable[[], float]:
    """Return a timer for the same rounds, on the same arrays, in one compiled call."""
    runner, inputs, shape = decoder.runner, decoder.inputs, decoder.largest
    planned = inputs.plans(*plan_key(decoder.start(1, shape)))
    roots = Tree.roots(decoder.capacity.sequences, shape.size)

    def rounds(models: Models, state: State, tables: jax.Array, plans: tuple) -> State:
        def one_round(_: jax.Array, state: State) -> State:
            tree = roots
            if shape.size > 1:
                state, tree = propose(models, state, tables, plans[0], runner.settings)
            return verify(models, state, tables, tree, plans[1], runner.settings)[0]

        return jax.lax.fori_loop(0, STEPS, one_round, state)

    plans = jax.device_put((planned.draft, planned.verify))
    jitted = jax.jit(rounds, donate_argnums=1, compiler_options=engine_options())
    program = jitted.lower(decoder.models, runner.state, runner.tables, plans).compile()

    def seconds_per_round() -> float:
        decoder.start(1, shape)
        start = time.perf_counter()
        runner.state = program(decoder.models, runner.state, runner.tables, plans)
        jax.block_until_ready(runner.state.sequences.lengths)
        return (time.perf_counter() - start) / STEPS

    return seconds_per_round
