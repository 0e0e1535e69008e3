"""The faults that other engines have had, each as a case with its right result."""

import signal
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from eaglejax import EaglejaxError, SamplingParams
from eaglejax.engine.batch import Batch
from eaglejax.engine.prompts import Prompt
from tests import oracle
from tests.engine.engines import (
    DEPTH,
    GREEDY,
    LIMIT,
    PAGE,
    SAMPLING_OPTIONS,
    assert_all_pages_return,
    draft_kv,
    make_engine,
    outputs,
    random_prompt,
    results,
    watch_programs,
)
from tests.goldens import golden

PROMPT = [24, 5, 80, 17, 91]


def plain(prompt, params=GREEDY, limit=LIMIT, likely=()):
    return oracle.decode(golden().target, prompt, params, limit, likely=likely)


def test_a_prompt_gives_the_same_twice_in_a_batch_and_alone():
    first, _, second = outputs(make_engine(), [PROMPT, random_prompt(9), PROMPT])
    (alone,) = outputs(make_engine(), [PROMPT])
    assert first == second == alone
    assert alone.token_ids == golden().prompts[0]["token_ids"][:20]
    assert sum(alone.accepted) > 8


def test_unseeded_calls_vary_and_a_seeded_one_is_the_same_in_every_slot():
    engine, free = make_engine(), SamplingParams(temperature=2, max_tokens=12)
    assert len({tuple(outputs(engine, [PROMPT], free)[0].token_ids) for _ in range(20)}) > 15
    seeded = replace(free, seed=7)
    for slot in range(4):
        params = [seeded if index == slot else free for index in range(4)]
        assert outputs(engine, [PROMPT] * 4, params)[slot].token_ids == plain(PROMPT, seeded)


def test_each_sampling_option_gives_plain_decodings_result_in_one_batch():
    params = [
        replace(GREEDY, seed=seed, max_tokens=40, **own)
        for seed, own in enumerate(SAMPLING_OPTIONS)
    ]
    for own, out in zip(
        params, outputs(make_engine(), [PROMPT] * len(params), params), strict=True
    ):
        assert out.token_ids == plain(PROMPT, own, likely=out.token_ids)
        without = SamplingParams(
            temperature=own.temperature,
            seed=own.seed,
            max_tokens=len(out.token_ids),
            stop_token_ids=own.stop_token_ids,
        )
        assert out.token_ids != plain(PROMPT, without, likely=out.token_ids), (
            "the option did nothing, so proves nothing"
        )


def assert_rated(entry, token, logprobs, top):
    order = np.argsort(-logprobs).tolist()
    assert set(entry) == {token, *order[:top]}
    for rated, logprob in entry.items():
        assert logprob.logprob == pytest.approx(logprobs[rated], abs=1e-4)
        assert logprob.rank == order.index(rated) + 1


@pytest.mark.parametrize("smaller", [{}, {"step_tokens": 7, "pages": 12}])
def test_logprobs_equal_a_teacher_forced_pass(smaller):
    """Also with the prompt in chunks, after preemption, and when its prefix is cached."""
    engine, prompt = make_engine(**smaller), random_prompt(19)
    outputs(engine, [prompt])
    params = [
        SamplingParams(
            temperature=0.7, seed=top, max_tokens=15, logprobs=top, prompt_logprobs=5 - top
        )
        for top in (0, 5)
    ]
    for own, result in zip(params, results(engine, [prompt] * 2, params), strict=True):
        out = result.outputs[0]
        text = prompt + out.token_ids
        forced = oracle.log_softmax(oracle.all_logits(golden().target, text))
        entries = result.prompt_logprobs + out.logprobs
        assert (entries[0], len(entries)) == (None, len(text))
        for position in range(1, len(text)):
            top = own.prompt_logprobs if position < len(prompt) else own.logprobs
            assert_rated(entries[position], text[position], forced[position - 1], top)
        total = forced[np.arange(len(prompt) - 1, len(text) - 1), out.token_ids].sum()
        assert out.cumulative_logprob == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("length", range(LIMIT - 2 - DEPTH, LIMIT))
def test_the_context_limit_fresh_and_after_preemption(length):
    prompt, params = random_prompt(length, length), SamplingParams(temperature=0)
    (fresh,) = outputs(make_engine(), [prompt], params)
    assert (fresh.token_ids, fresh.finish_reason) == (plain(prompt, params), "length")

    engine = make_engine()
    rounds = (batch := Batch(engine, [Prompt(prompt)], params)).rounds()
    next(rounds)
    for seat in list(engine.scheduler.running):
        engine.scheduler._preempt(seat)
    engine.scheduler._short_of_pages = False
    list(rounds)
    assert batch.requests[0].output.token_ids == fresh.token_ids


def test_a_pool_for_two_of_four_requests_gives_the_same_outputs(monkeypatch):
    prompts = [random_prompt(6, seed) for seed in range(4)]
    params = SamplingParams(seed=1, max_tokens=26, frequency_penalty=0.5)
    engine, preempted = make_engine(pages=2 * 32 // PAGE), []
    preempt = engine.scheduler._preempt
    monkeypatch.setattr(engine.scheduler, "_preempt", lambda s: (preempted.append(s), preempt(s)))
    tight = [out.token_ids for out in outputs(engine, prompts, params)]
    assert preempted
    assert tight == [plain(p, params, likely=t) for p, t in zip(prompts, tight, strict=True)]
    assert_all_pages_return(engine)


@pytest.mark.parametrize("tail", [[], [1], [1, 2, 3, 4, 5]])
def test_a_prefix_hit_loses_one_token_and_drafts_as_a_cold_start_does(tail):
    prefix = golden().prompts[0]["token_ids"][: 2 * PAGE]
    warm, seen = make_engine(), []
    outputs(warm, [[*prefix, 9, 9, 9]])
    for engine in (make_engine(), warm):
        batch = Batch(engine, [Prompt(prefix + tail)], GREEDY)
        rounds = batch.rounds()
        next(rounds)
        kv = draft_kv(engine, engine.scheduler.running[0], np.arange(1, len(prefix + tail) + 1))
        list(rounds)
        seen.append((batch.requests[0], kv))
    (cold, cold_kv), (hit, hit_kv) = seen
    assert (cold.cached_tokens, hit.cached_tokens) == (0, 2 * PAGE - 1)
    assert hit.output == cold.output
    np.testing.assert_allclose(hit_kv, cold_kv, atol=2e-5, equal_nan=False)


def test_a_hit_leaves_the_shared_pages_untouched():
    engine, prompt = make_engine(), random_prompt(3 * PAGE)
    outputs(engine, [prompt])
    engine.settle()
    state = engine.runner.state  # marked, so that writing the same KV again would show
    engine.runner.state = replace(state, cache=jax.tree.map(lambda p: p + 0.01, state.cache))
    before = [np.array(pool)[:3] for pool in jax.tree.leaves(engine.runner.state.cache)]
    assert results(engine, [prompt])[0].num_cached_tokens == 3 * PAGE - 1
    for old, pool in zip(before, jax.tree.leaves(engine.runner.state.cache), strict=True):
        np.testing.assert_array_equal(np.asarray(pool)[:3], old)


def test_an_answer_is_cached_for_the_next_turn():
    engine = make_engine()
    text = PROMPT + outputs(engine, [PROMPT])[0].token_ids
    (warm,), (cold,) = results(engine, [[*text, 3]]), results(make_engine(), [[*text, 3]])
    assert warm.num_cached_tokens == (len(text) - 1) // PAGE * PAGE - 1
    assert warm.outputs == cold.outputs


def test_two_arrivals_with_one_long_prefix_compute_it_once_and_read_nothing_unwritten():
    prompts = [[*random_prompt(40), last] for last in (1, 2)]
    both = results(make_engine(), prompts, replace(GREEDY, logprobs=0))
    assert [result.num_cached_tokens for result in both] == [0, 39]
    assert [result.outputs[0].token_ids for result in both] == list(map(plain, prompts))
    assert np.isfinite([result.outputs[0].cumulative_logprob for result in both]).all()


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_n_samples_share_their_prompts_pages(prefix_caching):
    engine, prompt = make_engine(prefix_caching=prefix_caching), random_prompt(4 * PAGE)
    params = SamplingParams(n=3, seed=10, temperature=1.5, max_tokens=30)
    batch = Batch(engine, [Prompt(prompt)], params)
    shared = {
        tuple(s.pages.page_ids[0][:4]) for _ in batch.rounds() for s in engine.scheduler.running
    }
    assert len(shared) == 1
    for index, request in enumerate(batch.requests):
        assert request.output.token_ids == plain(prompt, replace(params, seed=10 + index))
    assert bool(results(engine, [prompt])[0].num_cached_tokens) == prefix_caching


def test_a_step_is_dispatched_before_the_last_is_read(monkeypatch):
    engine, events = make_engine(), []
    dispatch, complete = engine.runner.dispatch, engine.scheduler.complete
    monkeypatch.setattr(engine.runner, "dispatch", lambda *s: (events.append("D"), dispatch(*s))[1])
    monkeypatch.setattr(engine.scheduler, "complete", lambda *r: (events.append("r"), complete(*r)))
    outputs(engine, [PROMPT], SamplingParams(seed=0, max_tokens=40))
    assert "".join(events).startswith("DDrDrDrDr")


def test_after_warm_up_nothing_compiles(compilations):
    engine = make_engine()
    engine.warm_up()
    programs = len(engine.runner.programs)
    compilations.clear()
    kinds = [GREEDY, SamplingParams(top_p=0.9, logprobs=3), replace(GREEDY, prompt_logprobs=2)]
    for count in (1, 2, 7):
        prompts = [random_prompt(length) for length in range(count, 60, 60 // count)]
        outputs(engine, prompts, [kinds[index % 3] for index in range(len(prompts))])
    assert not compilations
    assert len(engine.runner.programs) == programs


@pytest.mark.parametrize(("cores", "at_once"), [(1, 1), (2, 1), (4, 2), (64, 4)])
def test_a_small_machine_compiles_one_program_at_a_time(monkeypatch, cores, at_once):
    engine, together, threads = make_engine(), threading.Barrier(at_once), set()

    def job():
        threads.add(threading.get_ident())
        together.wait(timeout=30)
        time.sleep(0.01)  # a pool with room would now start another thread

    monkeypatch.setattr("eaglejax.engine.engine.usable_cores", lambda: cores)
    monkeypatch.setattr(engine.runner, "compile_jobs", lambda: [job] * 8)
    engine.warm_up()
    assert len(threads) == at_once


@pytest.mark.parametrize(("requests", "programs"), [(1, ["round"]), (3, ["propose", "verify"])])
def test_buffers_never_move_and_the_host_sends_only_what_changed(monkeypatch, requests, programs):
    if requests == 1:  # as under a GPU's CUDA graphs, where a program of its own copies the output
        monkeypatch.setattr("eaglejax.engine.runner.graph_loops_work", lambda device: True)
    engine, params = make_engine(), replace(GREEDY, max_tokens=40, logprobs=2)
    prompts, steps = (
        [random_prompt(5, seed) for seed in range(requests)],
        watch_programs(engine, monkeypatch),
    )
    for prompt, out in zip(prompts, outputs(engine, prompts, params), strict=True):
        assert out.token_ids == plain(prompt, params, likely=out.token_ids)
    copying = ["copy_output"] * engine.runner.settings.graph_loops
    assert steps[0] == [*["add_request"] * requests, "set_plans", "verify", *copying]
    steady = [*programs, *copying]
    assert {tuple(step) for step in steps[1:8]} == {(*steady,), ("set_plans", *steady)}


def test_a_prompts_pages_may_need_several_transfers(monkeypatch):
    engine, prompt = make_engine(), random_prompt(55)
    steps, params = watch_programs(engine, monkeypatch), replace(GREEDY, max_tokens=4)
    assert outputs(engine, [prompt], params)[0].token_ids == plain(prompt, params)
    assert steps[0].count("set_plans") == 2


def test_new_weights_act_as_a_fresh_engine_would(compilations):
    engine, prompt = make_engine(), golden().prompts[1]["token_ids"][:12]
    pair, rng = engine.loaded, np.random.default_rng(0)
    engine.warm_up()

    def shaken(model):
        def shake(weight):
            weight = np.asarray(weight)
            return (
                weight * np.float32(rng.uniform(0.3, 1.7, weight.shape))
                if weight.ndim == 2
                else weight
            )

        return jax.tree.map(shake, model)

    for name in ("target", "head"):
        (before,) = outputs(engine, [prompt])
        pair = replace(pair, **{name: shaken(getattr(pair, name))})
        compilations.clear()
        engine.replace_weights(**{name: getattr(pair, name)})
        (after,) = results(engine, [prompt])
        assert not compilations
        assert after.num_cached_tokens == 0
        assert after.outputs == outputs(make_engine(pair), [prompt]) != [before]


@pytest.mark.parametrize("during", ["schedule", "run", "_ending"])
def test_ctrl_c_leaves_the_engine_and_other_streams_whole(monkeypatch, during):
    """It strikes while scheduling, while the state is donated, or half-way through a round."""
    engine, long = make_engine(), replace(GREEDY, max_tokens=50)
    bystander = Batch(engine, [Prompt(PROMPT)], long)
    rounds = bystander.rounds()
    deltas = [next(rounds)]
    owners = {"schedule": engine.scheduler, "run": engine.runner.programs}
    owner = owners.get(during, bystander.requests[0])
    real = getattr(owner, during)

    def interrupted(*arguments):
        result = real(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(owner, during, interrupted)
        with pytest.raises(KeyboardInterrupt):
            outputs(engine, [random_prompt(9)])
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert outputs(engine, [random_prompt(9)])[0].token_ids == plain(random_prompt(9))
    streamed = [token for delta in [*deltas, *rounds] for token in delta.token_ids]
    assert streamed == plain(PROMPT, long, likely=streamed)
    assert_all_pages_return(engine)


def test_a_callers_pause_is_not_charged_to_the_tree(monkeypatch):
    engine, timings, pauses = make_engine(), [], []
    monkeypatch.setattr(engine.policy, "observe", lambda *seen: timings.append(seen[-1]))
    clock = SimpleNamespace(perf_counter=lambda: time.perf_counter() + sum(pauses))
    monkeypatch.setattr("eaglejax.engine.engine.time", clock)
    for index, _ in enumerate(Batch(engine, [Prompt(PROMPT)], GREEDY).rounds()):
        pauses.append(3600 * (index == 2))
    assert 0 < max(timings) < 3600


def test_threads_share_the_batch(monkeypatch):
    engine, answers, together, sizes = make_engine(), {}, threading.Barrier(6), []
    submit, dispatch = engine.submit, engine.runner.dispatch
    monkeypatch.setattr(engine, "submit", lambda requests: (submit(requests), together.wait()))
    monkeypatch.setattr(
        engine.runner, "dispatch", lambda s, c: (sizes.append(len(s.scheduled)), dispatch(s, c))[1]
    )

    def ask(seed):
        answers[seed] = outputs(engine, [random_prompt(8, seed)])[0].token_ids

    threads = [threading.Thread(target=ask, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert max(sizes) == 4
    assert answers == {s: plain(random_prompt(8, s), likely=answers[s]) for s in range(6)}


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "prompt 1: the prompt is empty"),
        ([96], {}, "token id 96, outside the vocabulary"),
        ([-1], {}, "token id -1"),
        ([1.0], {}, "not a token id"),
        ([1] * LIMIT, {}, "the model's context of 64"),
        ([1] * 40, {}, "the whole KV pool of 40"),
        ([1], {"logit_bias": {96: 1}}, "logit_bias holds token id 96"),
        ([1], {"stop_token_ids": [96]}, "stop_token_ids holds token id 96"),
        ([1], {"stop": "x"}, "need a tokenizer"),
    ],
)
def test_a_bad_request_is_refused_before_any_is_queued(prompt, settings, message):
    engine = make_engine(pages=10)
    with pytest.raises(EaglejaxError, match=message):
        outputs(engine, [PROMPT, prompt], [GREEDY, SamplingParams(**settings)])
    assert not engine.busy
