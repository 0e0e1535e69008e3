"""Logits that are not finite end their own request with an error, and no other."""

from dataclasses import replace
from random import Random

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.config import SpeculativeConfig
from eaglejax.engine.batch import Batch
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.prompts import Prompt
from eaglejax.errors import NonFiniteError
from eaglejax.train.data.conversations import TurnRequest
from eaglejax.train.data.recorder import Recorder
from tests.engine.engines import (
    DEPTH,
    GREEDY,
    TREE,
    ScriptedPair,
    assert_all_pages_return,
    make_engine,
    outputs,
    results,
)
from tests.goldens import golden, overflowing_at

# The first answer's fourth token. The second's first 20 do not have it.
BAD, (FAILING, SOUND, *_) = 54, golden().prompts
PROMPTS = [FAILING["prompt_token_ids"], SOUND["prompt_token_ids"]]


@pytest.fixture(scope="module")
def target():
    return overflowing_at(BAD, golden().target)


@pytest.fixture
def engine(target):
    engine = make_engine(LoadedModels(target, golden().head, TREE))
    yield engine
    assert_all_pages_return(engine)


def test_the_other_prompts_keep_their_answers(engine, monkeypatch):
    monkeypatch.setattr(Engine, "from_args", lambda args: engine)
    llm = eaglejax.LLM("unused")
    with pytest.raises(eaglejax.EaglejaxError, match="logits for prompt 0 are not finite") as error:
        llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], GREEDY)
    failed, sound = (result.outputs[0] for result in error.value.results)
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert (sound.finish_reason, sound.token_ids) == ("length", SOUND["token_ids"][:20])


@pytest.mark.parametrize("temperature", [0, 0.01])
def test_a_stream_gives_the_tokens_before_the_overflow(engine, temperature):
    params, tokens = replace(GREEDY, temperature=temperature, top_k=5, top_p=0.9, seed=0), []
    deltas = Batch(engine, [Prompt(PROMPTS[0])], params).rounds()
    with pytest.raises(NonFiniteError):
        tokens.extend(token for delta in deltas for token in delta.token_ids)
    assert tokens == FAILING["token_ids"][:4]


def test_a_draft_that_overflows_is_only_a_wrong_draft(target):
    script = [*PROMPTS[1], *SOUND["token_ids"][:20]]
    script[len(PROMPTS[1]) + 3 :: 4] = [BAD] * 5
    config = SpeculativeConfig(num_speculative_tokens=DEPTH)
    (out,) = outputs(make_engine(ScriptedPair(target, None, config, script=script)), PROMPTS[1:])
    assert out.token_ids == SOUND["token_ids"][:20]
    assert max(out.accepted) == 3


def test_a_prompt_that_overflows_leaves_its_prefix_sound(engine):
    with pytest.raises(NonFiniteError):
        results(engine, [[*PROMPTS[1], BAD, 1]])
    (result,) = results(engine, PROMPTS[1:])
    assert result.num_cached_tokens == len(PROMPTS[1]) - 1
    assert result.outputs[0].token_ids == SOUND["token_ids"][:20]
    assert sum(result.outputs[0].accepted) > 5


def test_a_prompt_that_cannot_be_scored_fails_before_its_end(engine):
    batch = Batch(engine, [Prompt([BAD, *range(40)])], replace(GREEDY, prompt_logprobs=1))
    with pytest.raises(NonFiniteError):
        list(batch.rounds())
    assert batch.requests[0].prompt_logprobs == [None]


def test_generate_raises_or_under_a_trace_marks_the_row(target):
    ids = np.int32([np.pad(prompt, (0, 16 - len(prompt))) for prompt in PROMPTS])

    def generate(target):
        lengths, options = np.int32([5, 16]), {"temperature": 0, "pad_token_id": -7}
        return eaglejax.generate(target, None, ids, lengths, max_new_tokens=8, **options)

    with pytest.raises(NonFiniteError, match="prompt 0"):
        generate(target)
    out = jax.jit(generate)(target)
    assert (out.failed.tolist(), out.lengths.tolist()) == ([True, False], [0, 8])
    assert out.tokens.tolist() == [[-7] * 8, SOUND["token_ids"][:8]]
    assert np.isnan(out.logprobs).all(-1).tolist() == [True, False]


def test_score_is_nan_only_after_the_overflow(target):
    text = [[*PROMPTS[0], BAD, 1, 2]]
    found, sound = (eaglejax.score(each, text, [8])[0] for each in (target, golden().target))
    np.testing.assert_allclose(found, [*sound[:6], np.nan, np.nan], atol=1e-5)


@pytest.mark.exhaustive
def test_watching_rounds_raises(target):
    with pytest.raises(NonFiniteError):
        list(eaglejax.watch_rounds(target, golden().head, PROMPTS[0], {}, 8))


def test_no_corpus_is_written_from_it(target):
    recorder = Recorder(target, (0,), rows=16, capacity=8)
    recorder.start(0, 0, TurnRequest([BAD], max_tokens=4, temperature=0), Random(0))
    with pytest.raises(NonFiniteError, match="the corpus"):
        recorder.step()
