"""Stops, caps and page edges, under a drafter that is right exactly where the test wants."""

from dataclasses import replace

import pytest

from eaglejax.engine.batch import Batch
from eaglejax.engine.prompts import Prompt
from eaglejax.tokenizer.tokenizer import load_tokenizer
from tests.engine.engines import (
    DEPTH,
    GREEDY,
    PAGE,
    assert_all_pages_return,
    outputs,
    random_prompt,
    scripted_engine,
)
from tests.goldens import golden, text_of, write_chat_model

PROMPT = golden().prompts[1]["prompt_token_ids"]
ANSWER = golden().prompts[1]["token_ids"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(write_chat_model(tmp_path_factory.mktemp("chat") / "model"))


def always_right(tokenizer=None, eos=()):
    engine = scripted_engine(PROMPT + ANSWER, tokenizer)
    engine.rules = replace(engine.rules, eos_ids=eos)
    return engine


@pytest.mark.parametrize("place", range(DEPTH + 2))
def test_nothing_follows_eos(place, tokenizer):
    engine, end = always_right(tokenizer, eos=(ANSWER[place],)), ANSWER.index(ANSWER[place])
    (out,) = outputs(engine, [PROMPT])
    assert (out.token_ids, out.text) == (ANSWER[: end + 1], text_of(ANSWER[:end]))
    assert (out.finish_reason, out.stop_reason) == ("stop", None)
    assert out.accepted == ([min(end, DEPTH)] if end else [])
    assert outputs(engine, [PROMPT], replace(GREEDY, ignore_eos=True))[0].token_ids == ANSWER[:20]
    assert_all_pages_return(engine)


@pytest.mark.parametrize(
    ("cap", "length", "reason"), [(5, 3, "stop"), (3, 3, "stop"), (2, 2, "length")]
)
def test_a_stop_and_a_cap_in_one_accepted_run(cap, length, reason):
    engine = always_right()
    (out,) = outputs(engine, [PROMPT], replace(GREEDY, max_tokens=cap, stop_token_ids=[ANSWER[2]]))
    assert (out.token_ids, out.finish_reason, out.accepted) == (
        ANSWER[:length],
        reason,
        [length - 1],
    )
    assert_all_pages_return(engine)


def test_a_stop_string_across_two_rounds_is_never_streamed(tokenizer):
    engine, last_of_round = always_right(tokenizer), DEPTH + 1
    stop = text_of(ANSWER[last_of_round : last_of_round + 2])
    deltas = list(Batch(engine, [Prompt(PROMPT)], replace(GREEDY, stop=stop)).rounds())
    assert "".join(delta.text for delta in deltas) == text_of(ANSWER[:last_of_round])
    assert [len(delta.token_ids) for delta in deltas] == [1, DEPTH + 1, 1]
    assert [delta.accepted for delta in deltas] == [[], [DEPTH], [1]]
    assert (deltas[-1].finish_reason, deltas[-1].stop_reason) == ("stop", stop)
    assert_all_pages_return(engine)


def test_a_stop_string_waits_for_min_tokens(tokenizer):
    params = replace(GREEDY, stop=text_of(ANSWER[1:4]), min_tokens=4)
    assert outputs(always_right(tokenizer), [PROMPT], params)[0].finish_reason == "length"
    assert (
        len(outputs(always_right(tokenizer), [PROMPT], replace(params, min_tokens=3))[0].token_ids)
        == 4
    )


@pytest.mark.parametrize("offset", range(PAGE))
@pytest.mark.parametrize("right", range(DEPTH + 1))
def test_every_accepted_length_at_every_page_offset(offset, right):
    script = list(ANSWER)
    script[offset + 1 + right] = (script[offset + 1 + right] + 1) % 96
    engine = scripted_engine(PROMPT + script)
    (out,) = outputs(engine, [PROMPT + ANSWER[:offset]])
    assert (out.accepted[0], out.token_ids) == (right, ANSWER[offset : offset + 20])
    assert_all_pages_return(engine)


@pytest.mark.parametrize("steps", [0, 1, 4], ids=["queued", "in prefill", "in decode"])
def test_a_cancel_frees_every_page(steps):
    engine = always_right()
    (request,) = engine.rules.samples(random_prompt(40), GREEDY)
    engine.submit([request])
    for _ in range(steps):
        engine.step()
    assert bool(request.output.token_ids) == (steps == 4)
    request.cancel()
    engine.step()
    assert not any(engine.scheduler.kv_manager.used_pages)
    assert not engine.busy
