"""An id outside the vocabulary ends its answer with an error, in every way of decoding."""

from dataclasses import replace
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaglejax
from eaglejax.engine.batch import Batch
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.request import RequestRules
from eaglejax.engine.scheduler_output import SampledToken
from eaglejax.errors import InvalidTokenError
from eaglejax.sampling import Sampler, argmax
from eaglejax.train.data.conversations import TurnRequest
from eaglejax.train.data.recorder import Recorder
from tests.engine.engines import GREEDY, assert_all_pages_return, make_engine
from tests.goldens import golden

# The first answer's fourth token. The second's first 20 do not have it.
SPOILT, (FAILING, SOUND, *_) = 54, golden().prompts
PROMPTS = [FAILING["prompt_token_ids"], SOUND["prompt_token_ids"]]
VOCAB, GARBAGE = 96, 1_065_358_331
CAUSE = f"id {GARBAGE} for .* outside the vocabulary of {VOCAB}"


@pytest.fixture(autouse=True, scope="module")
def faulty_sampler():
    """It returns garbage in place of one token. No program that has it may outlive these tests."""

    def faulty(draw):
        return lambda *given: jnp.where((drawn := draw(*given)) == SPOILT, GARBAGE, drawn)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "sample", faulty(Sampler.sample))
        patch.setattr("eaglejax.decode.sample.argmax", faulty(argmax))
        patch.setenv("EAGLEJAX_CACHE_LIMIT_GB", "0")
        jax.clear_caches()
        yield
    jax.clear_caches()


def test_a_request_fails_after_its_valid_tokens_and_the_others_go_on():
    engine = make_engine()
    batch, results = Batch(engine, [Prompt(prompt) for prompt in PROMPTS], GREEDY), []
    with pytest.raises(InvalidTokenError, match=CAUSE):
        results.extend(batch.results())
    assert [each.outputs[0].token_ids for each in results] == [[], SOUND["token_ids"][:20]]
    assert batch.requests[0].token_ids == PROMPTS[0] + FAILING["token_ids"][:3]
    assert_all_pages_return(engine)


@pytest.mark.parametrize("invalid", [-2, VOCAB, GARBAGE])
@pytest.mark.parametrize("place", ["token", "alternative", "prompt's alternative"])
def test_no_invalid_id_is_reported(invalid, place):
    params = replace(GREEDY, logprobs=1, prompt_logprobs=1)
    (request,) = RequestRules(VOCAB, (), 64, 64, None).samples([1, 2], params)
    token, alternative = (invalid, 3) if place == "token" else (2, invalid)
    choices = [SampledToken(token, -1.0, 2, [(alternative, -0.5)])]
    if place == "prompt's alternative":
        request.add_prompt_logprobs(1, choices)
    else:
        request.add_round(choices, accepted=0, drafted=0)
    assert (request.output.finish_reason, request.invalid_id) == ("error", invalid)
    assert (request.output.token_ids, request.output.logprobs) == ([], [])
    assert request.prompt_logprobs == [None]


def test_generate_raises_or_under_a_trace_marks_the_row():
    ids = np.int32([np.pad(prompt, (0, 16 - len(prompt))) for prompt in PROMPTS])

    def generate(target):
        return eaglejax.generate(target, None, ids, [5, 16], max_new_tokens=8, temperature=0)

    with pytest.raises(InvalidTokenError, match=CAUSE):
        generate(golden().target)
    out = jax.jit(generate)(golden().target)
    assert (out.failed.tolist(), out.lengths.tolist()) == ([True, False], [0, 8])
    assert out.tokens.tolist() == [[0] * 8, SOUND["token_ids"][:8]]


def test_watching_rounds_raises():
    with pytest.raises(InvalidTokenError, match=CAUSE):
        list(eaglejax.watch_rounds(golden().target, golden().head, PROMPTS[0], {}, 8))


def test_no_corpus_is_written_from_it():
    recorder = Recorder(golden().target, (0,), rows=16, capacity=16)
    recorder.start(0, 0, TurnRequest(PROMPTS[0], max_tokens=8, temperature=0), Random(0))
    with pytest.raises(InvalidTokenError, match=CAUSE):
        [recorder.step() for _ in range(12)]
