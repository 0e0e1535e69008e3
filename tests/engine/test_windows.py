"""Five sliding layers to one full, and a head with a window of its own, far past both."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from eaglejax import SamplingParams
from eaglejax.config import SpeculativeConfig
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.engine import Engine
from eaglejax.engine.inputs import StepInputs
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.scheduler import Scheduler
from eaglejax.engine.steps import PROPOSE, ROUND
from tests import oracle
from tests.engine.engines import assert_all_pages_return, outputs, results
from tests.tiny import tiny_head, tiny_layer, windowed_target

VOCAB, WINDOW, HEAD_WINDOW, SEATS = 8, 64, 24, 4
CONTEXT = 16 * WINDOW
TREE = SpeculativeConfig(num_speculative_tokens=3, eagle_topk=2, num_draft_tokens=6)
PARAMS = SamplingParams(seed=0, max_tokens=90, logprobs=0)


@pytest.fixture(scope="module")
def engines():
    target = windowed_target([*[WINDOW] * 5, None], VOCAB)
    head = tiny_head(target, layers=(tiny_layer(window=HEAD_WINDOW),))
    pairs = {"plain": LoadedModels(target), "speculative": LoadedModels(target, head, TREE)}
    options = EngineArgs(max_model_len=CONTEXT, max_num_seqs=SEATS)
    with pytest.MonkeyPatch.context() as patch:  # one size of each step, to compile less
        patch.setattr(StepInputs, "token_buckets", property(lambda s: (s.capacity.step_tokens,)))
        patch.setattr(StepInputs, "drafting_buckets", (SEATS,))
        yield {name: Engine(pair, options) for name, pair in pairs.items()}


@pytest.fixture
def engine(engines):
    """The speculative one, with nothing cached."""
    engine = engines["speculative"]
    engine.drop_prefixes()
    capacity = engine.scheduler.capacity
    yield engine
    assert_all_pages_return(engine)
    engine.scheduler = Scheduler(capacity, prefix_caching=True)


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, length).tolist()


def assert_as_with_no_cache(engine, prompt, out, params=PARAMS):
    target, new = engine.loaded.target, out.token_ids
    params = replace(params, seed=params.seed + out.index)
    assert new == oracle.decode(target, prompt, params, CONTEXT, likely=new)
    forced = oracle.log_softmax(oracle.all_logits(target, prompt + new))[len(prompt) - 1 :]
    rated = [entry[token].logprob for entry, token in zip(out.logprobs, new, strict=True)]
    np.testing.assert_allclose(rated, forced[np.arange(len(new)), new], atol=2e-5)


def poison_free_pages(engine, patch):
    """Before each step, every page that is neither held nor cached becomes NaN."""
    runner, dispatch = engine.runner, engine.runner.dispatch

    def poisoned(*arguments):
        cache, specs = runner.state.cache, engine.loaded.models.kv_specs
        pools = [np.array(pool) for pool in cache.pools(specs)]
        for spec, pool in zip(specs, pools, strict=True):
            pool[
                engine.scheduler.kv_manager.allocators[cache.sizes.table_of(spec.window)]._free
            ] = np.nan
        pools = jax.device_put(pools, jax.devices()[0])
        runner.state = replace(runner.state, cache=cache.with_pools(specs, pools))
        return dispatch(*arguments)

    patch.setattr(runner, "dispatch", poisoned)


def with_drafts(engine, prompt):
    """One request's result, and the tokens of every tree that was drafted for it."""
    trees, run = [], engine.runner.programs.run

    def watched(step, *arguments):
        result = run(step, *arguments)
        if step in (PROPOSE, ROUND):
            tree = jax.tree.map(np.array, engine.runner.buffers.tree)
            trees.append(tree.tokens[tree.sizes > 1].tolist())
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.runner.programs, "run", watched)
        (result,) = results(engine, [prompt], PARAMS)
        engine.settle()
    return result, trees


@pytest.mark.parametrize(
    "name", [pytest.param("plain", marks=pytest.mark.exhaustive), "speculative"]
)
def test_sixteen_windows_are_served_from_under_30_percent_of_the_bytes(engines, name):
    engine, params = engines[name], replace(PARAMS, max_tokens=None)
    prompts = [prompt_of(CONTEXT - 80 - 7 * seed, seed) for seed in range(SEATS)]
    requests = [request for prompt in prompts for request in engine.rules.samples(prompt, params)]
    engine.submit(requests)
    engine.step()
    together = 0
    while engine.busy:
        engine.step()
        together = max(together, len(engine.scheduler.decoding))
    assert together == SEATS
    for prompt, request in zip(prompts, requests, strict=True):
        assert (len(request.token_ids), request.preemptions) == (CONTEXT, 0)
        assert_as_with_no_cache(engine, prompt, request.output, params)
        assert (sum(request.output.accepted) > 20) == (name == "speculative")

    pools = jax.tree.leaves(engine.runner.state.cache)
    token_bytes = 2 * 2 * 8 * 4  # a key and a value, of 2 heads of 8 floats
    all_full = len(pools) * SEATS * CONTEXT * token_bytes
    assert sum(pool.nbytes for pool in pools) <= 0.3 * all_full


def test_drafts_are_the_same_if_every_page_given_back_is_poisoned_as_if_none_were(engine):
    prompt = prompt_of(100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.scheduler.kv_manager, "free_passed", lambda pages, computed: None)
        kept, kept_trees = with_drafts(engine, prompt)
    engine.drop_prefixes()
    with pytest.MonkeyPatch.context() as patch:
        for allocator in engine.scheduler.kv_manager.allocators:
            patch.setattr(allocator, "cache", lambda page, name: None)
        poison_free_pages(engine, patch)
        result, trees = with_drafts(engine, prompt)
    assert_as_with_no_cache(engine, prompt, result.outputs[0])
    assert (result.outputs[0].accepted, trees) == (kept.outputs[0].accepted, kept_trees)


@pytest.mark.parametrize("tail", [[], [1, 2, 3]])
def test_a_hit_needs_only_the_last_window_and_drafts_as_a_cold_start_does(
    engine, tail, monkeypatch
):
    prefix = prompt_of(12 * WINDOW)  # more than either sliding pool holds
    cold, cold_trees = with_drafts(engine, prefix + tail)
    engine.drop_prefixes()
    poison_free_pages(engine, monkeypatch)
    outputs(engine, [[*prefix, 7]], replace(PARAMS, max_tokens=2))
    warm, warm_trees = with_drafts(engine, prefix + tail)
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, len(prefix) - 1)
    assert_as_with_no_cache(engine, prefix + tail, warm.outputs[0])
    assert (warm.outputs[0].accepted, warm_trees) == (cold.outputs[0].accepted, cold_trees)


def test_n_samples_share_a_window_and_are_preempted_as_their_own_windows_grow(engine, monkeypatch):
    capacity = replace(engine.scheduler.capacity, sliding=((HEAD_WINDOW, 12), (WINDOW, 14)))
    engine.scheduler = Scheduler(capacity, prefix_caching=False)
    poison_free_pages(engine, monkeypatch)
    prompt, params = prompt_of(200), replace(PARAMS, n=SEATS)
    samples = engine.rules.samples(prompt, params)
    engine.submit(samples)
    engine.settle()
    assert [request.cached_tokens for request in samples] == [0, 191, 191, 191]
    assert any(request.preemptions for request in samples)
    for request in samples:
        assert_as_with_no_cache(engine, prompt, request.output)


def test_usage_is_that_of_the_fullest_table(engine):
    engine.submit(engine.rules.samples(prompt_of(100), replace(PARAMS, max_tokens=1)))
    engine.step()
    assert engine.stats().kv_cache_usage == 7 / dict(engine.scheduler.capacity.sliding)[HEAD_WINDOW]
