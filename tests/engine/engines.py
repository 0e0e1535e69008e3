"""Engines over a golden pair. All have the same shapes, so the programs compile once."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from eaglejax import SamplingParams
from eaglejax.config import SpeculativeConfig
from eaglejax.decode.state import Models
from eaglejax.draft.base import Drafter
from eaglejax.draft.tree import ROOT, DraftCandidates
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.batch import Batch
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.scheduler import Scheduler
from tests.goldens import golden

LIMIT, PAGE, DEPTH = 64, 4, 5
OPTIONS = EngineArgs(
    max_model_len=LIMIT, max_num_seqs=4, max_num_batched_tokens=32, block_size=PAGE, num_blocks=96
)
TREE = SpeculativeConfig(num_speculative_tokens=DEPTH, eagle_topk=2, num_draft_tokens=8)
GREEDY = SamplingParams(temperature=0, max_tokens=20)
SAMPLING_OPTIONS = [
    {"temperature": 1.5, "top_k": 4},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 2, "min_p": 0.1},
    {"logit_bias": {83: -100}},  # the third greedy token
    {"logit_bias": {7: 30}, "frequency_penalty": 2},  # repeats one token until that costs too much
    {"temperature": 1, "presence_penalty": -1.5},
    {"repetition_penalty": 3},
    {"stop_token_ids": [83, 50], "min_tokens": 4},
]


def fuse_rounds(engine):
    """Run one sequence's round as one program, as an accelerator does."""
    engine.runner.round_sizes = engine.runner._inputs.round_sizes


def make_engine(pair=None, prefix_caching=True, options=OPTIONS, **smaller):
    """`smaller` lowers fields of the scheduler's `Capacity`. The pools start as NaN."""
    engine = Engine(pair or LoadedModels(golden().target, golden().head, TREE), options)
    if pair is None and not options.enforce_eager:
        fuse_rounds(engine)
    capacity = replace(engine.scheduler.capacity, **smaller)
    engine.scheduler = Scheduler(capacity, prefix_caching)
    engine.rules = replace(engine.rules, pool_tokens=capacity.pool_tokens)
    state = engine.runner.state
    engine.runner.state = replace(state, cache=jax.tree.map(_all_nan, state.cache))
    return engine


def _all_nan(pool):
    return pool | 0x7F if pool.dtype == np.uint8 else pool + np.nan  # a CPU holds FP8 as its bits


def results(engine, prompts, params=GREEDY):
    return list(Batch(engine, [Prompt(prompt) for prompt in prompts], params).results())


def outputs(engine, prompts, params=GREEDY):
    return [result.outputs[0] for result in results(engine, prompts, params)]


def assert_all_pages_return(engine):
    for _ in range(20_000):  # far more than any test needs, but a livelock must not hang
        if engine.busy:
            engine.step()
    assert not engine.busy
    assert not any(engine.scheduler.kv_manager.used_pages)
    assert not engine.scheduler.kv_manager.used_snapshots


def addresses(engine):
    """Where each shard of each of the engine's buffers lies."""
    leaves = jax.tree.leaves(jax.block_until_ready(engine.runner.buffers))
    return [shard.data.unsafe_buffer_pointer() for x in leaves for shard in x.addressable_shards]


def watch_programs(engine, monkeypatch):
    """A list that gains, for each step, the names of the programs that it dispatched.

    After each program, every buffer must lie where it did at first.
    """
    runner, steps, first = engine.runner, [], addresses(engine)
    dispatch, run = runner.dispatch, runner.programs.run

    def watched(step, *arguments):
        result = run(step, *arguments)
        steps[-1].append(step.name)
        assert addresses(engine) == first
        return result

    monkeypatch.setattr(runner, "dispatch", lambda *each: (steps.append([]), dispatch(*each))[1])
    monkeypatch.setattr(runner.programs, "run", watched)
    return steps


def draft_table(engine):
    """That of the head's first layer, which may slide."""
    return engine.scheduler.kv_manager.sizes.table_of(engine.loaded.head.kv_specs[0].window)


def draft_kv(engine, seat, slots):
    pool = np.asarray(engine.runner.state.cache.pools(engine.loaded.head.kv_specs)[0])
    return pool[np.array(seat.pages.page_ids[draft_table(engine)])[slots // PAGE], :, slots % PAGE]


def random_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 96, length).tolist()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScriptedDrafter(Drafter):
    """Drafts the script's token for each position, as a chain."""

    script: jax.Array

    def propose(self, target, inputs, pages, pools):
        steps = jnp.arange(inputs.largest.size - 1)
        tokens = self.script[inputs.lengths[:, None] + steps]
        parents = jnp.broadcast_to(ROOT + steps, tokens.shape)
        return DraftCandidates(tokens, parents, jnp.zeros(tokens.shape)), pools


@dataclass(frozen=True)
class ScriptedPair(LoadedModels):
    script: tuple = ()

    @property
    def models(self):
        script = np.pad(np.int32(self.script), (0, LIMIT + DEPTH - len(self.script)))
        return Models(self.target, ScriptedDrafter(jnp.asarray(script)))


def scripted_engine(script, tokenizer=None):
    config = SpeculativeConfig(num_speculative_tokens=DEPTH)
    return make_engine(ScriptedPair(golden().target, None, config, tokenizer, script=tuple(script)))
