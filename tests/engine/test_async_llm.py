"""`AsyncLLM`, as a user's own server would call it."""

import asyncio
import gc
import inspect
import subprocess
import sys
import weakref
from contextlib import aclosing
from dataclasses import fields, replace

import pytest

from eaglejax import LLM, AsyncLLM, EaglejaxError, SamplingParams
from eaglejax.engine.args import EngineArgs
from eaglejax.errors import EngineDeadError
from tests import oracle
from tests.engine.engines import DEPTH, GREEDY, LIMIT, PAGE, random_prompt
from tests.goldens import golden
from tests.manual import ROOT
from tests.serve.servers import until

LONG = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)


def make_llm():
    tree = {"num_speculative_tokens": DEPTH, "eagle_topk": 2, "num_draft_tokens": 8}
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "block_size": PAGE, "num_blocks": 96}
    head = {"model": golden().folder / "head", **tree}
    return AsyncLLM(golden().target_folder, head, "float32", LIMIT, **sizes)


@pytest.fixture
def llm():
    yield (llm := make_llm())
    asyncio.run(llm.close())


def ids(prompt):
    return {"prompt_token_ids": prompt}


async def collect(outputs):
    return [output async for output in outputs]


def test_concurrent_calls_each_get_plain_decodings_tokens_on_one_loop_after_another(llm):
    prompts = [golden().prompts[1]["token_ids"][:8], *(random_prompt(9, s) for s in range(5))]

    async def ask_all():
        return await asyncio.gather(*(collect(llm.generate(ids(p), GREEDY)) for p in prompts))

    for answers in (asyncio.run(ask_all()), asyncio.run(ask_all())):
        for prompt, outputs in zip(prompts, answers, strict=True):
            expected = oracle.decode(golden().target, prompt, GREEDY)
            so_far = [output.outputs[0].token_ids for output in outputs]
            assert so_far[-1] == expected
            assert all(tokens == expected[: len(tokens)] for tokens in so_far)
            assert len(set(map(len, so_far))) == len(so_far)  # no output changed once yielded
            assert [output.finished for output in outputs].index(True) == len(outputs) - 1
            assert outputs[-1].prompt_token_ids == prompt
        assert sum(answers[0][-1].outputs[0].accepted) > 0
    assert answers[0][-1].num_cached_tokens > 0


def test_samples_and_logprobs_come_as_from_llm(llm):
    params = SamplingParams(n=2, seed=3, max_tokens=6, logprobs=1, prompt_logprobs=0)
    *_, last = asyncio.run(collect(llm.generate(ids(prompt := random_prompt(7)), params)))
    assert len(last.prompt_logprobs) == len(prompt)
    for index, sample in enumerate(last.outputs):
        own = replace(params, seed=3 + index)
        assert sample.token_ids == oracle.decode(golden().target, prompt, own)
        assert len(sample.logprobs) == len(sample.token_ids)


def test_abort_and_leaving_early_end_a_call_and_free_its_pages(llm):
    async def run():
        waiting = asyncio.create_task(collect(llm.generate(ids([1, 2]), LONG, "a")))
        await asyncio.sleep(0)  # it is open, and its prompt is being read
        with pytest.raises(EaglejaxError, match="still open"):
            await collect(llm.generate(ids([3]), LONG, "a"))
        await llm.abort("a")
        assert (await waiting)[-1].outputs[0].finish_reason == "abort"
        async with aclosing(llm.generate(ids([1, 2]), LONG, "a")) as outputs:
            await anext(outputs)
        assert await llm.reset_prefix_cache()

    asyncio.run(run())
    assert not llm.calls
    assert llm.stats()[:4] == (0, 0, 0, 0)


def test_a_bad_request_is_refused_and_spoils_nothing(llm):
    with pytest.raises(EaglejaxError, match="too long"):
        asyncio.run(collect(llm.generate(ids([1] * LIMIT), GREEDY)))
    with pytest.raises(EaglejaxError, match="request_id must be a string"):
        asyncio.run(collect(llm.generate(ids([1]), GREEDY, 7)))
    assert asyncio.run(collect(llm.generate(ids([1]), GREEDY)))[-1].finished


def test_a_failed_engine_fails_open_and_later_calls(llm, monkeypatch):
    monkeypatch.setattr(llm._engine, "step", lambda: 1 / 0)
    for _ in range(2):
        with pytest.raises(EngineDeadError) as caught:
            asyncio.run(collect(llm.generate(ids([1]), GREEDY)))
        assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_job_that_fails_the_engine_does_not_leave_its_caller_waiting(llm, monkeypatch):
    monkeypatch.setattr(llm._engine, "drop_prefixes", lambda: 1 / 0)
    with pytest.raises(EngineDeadError) as caught:
        asyncio.run(llm.reset_prefix_cache())
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_closing_fails_open_and_later_calls(llm):
    async def run():
        async with llm:
            waiting = asyncio.create_task(collect(llm.generate(ids([1, 2]), LONG)))
            await asyncio.sleep(0)
        for call in (waiting, collect(llm.generate(ids([1]))), llm.__aenter__()):
            with pytest.raises(EaglejaxError, match="closed"):
                await call

    asyncio.run(run())


def test_dropping_it_ends_its_thread_and_frees_its_engine():
    llm = make_llm()
    asyncio.run(collect(llm.generate(ids([1]), GREEDY)))
    engine, thread = weakref.ref(llm._engine), llm._thread._thread
    del llm
    until(lambda: (gc.collect(), engine() is None)[1])
    until(lambda: not thread.is_alive())


def test_a_program_that_ends_in_the_middle_of_a_step_waits_for_it():
    script = """
import asyncio, threading, time
from tests.engine.test_async_llm import make_llm
llm, began = make_llm(), threading.Event()
def slow_step():
    if not began.is_set():
        began.set(), time.sleep(1), print("the step ended", flush=True)
llm._engine.step = slow_step
async def main():
    task = asyncio.create_task(anext(llm.generate({"prompt_token_ids": [1]})))
    await asyncio.to_thread(began.wait)
asyncio.run(main())
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert (ended.returncode, ended.stdout) == (0, "the step ended\n"), ended.stderr


@pytest.mark.parametrize("kind", [LLM, AsyncLLM])
def test_help_shows_every_argument(kind):
    parameters = inspect.signature(kind).parameters
    assert list(parameters) == [each.name for each in fields(EngineArgs)]
    assert parameters["model"].default is inspect.Parameter.empty
