"""vLLM's protocol, through the stubs that its own package ships."""

import hashlib
import io
import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated import common_pb2 as common

from eaglejax import SamplingParams
from eaglejax.engine.request import Request
from eaglejax.serve import vllm_service
from eaglejax.tokenizer.tokenizer import load_tokenizer
from tests import oracle
from tests.goldens import golden, ids_of, text_of
from tests.serve.servers import answer, message, status, until

CASE = golden().prompts[1]
PROMPT, TOKENS = CASE["prompt_token_ids"], CASE["token_ids"]


def test_a_stream_has_each_round_then_the_whole_answer_and_its_speculation(server):
    rounds = CASE["accepted"][:6]
    length = 1 + len(rounds) + sum(rounds)
    *chunks, last = server.generate(PROMPT, stream=True, max_tokens=length)
    assert [token for each in chunks for token in each.chunk.token_ids] == TOKENS[:length]
    assert sum(each.chunk.completion_tokens for each in chunks) == length
    assert {each.chunk.prompt_tokens for each in chunks} == {len(PROMPT)}
    assert last.complete == vllm.GenerateComplete(
        output_ids=TOKENS[:length],
        finish_reason="length",
        prompt_tokens=len(PROMPT),
        completion_tokens=length,
        spec_accepted_tokens=sum(rounds),
        spec_draft_tokens=3 * len(rounds),
    )


@pytest.mark.parametrize("stream", [False, True])
def test_samples_follow_their_seeds_under_every_setting(server, stream):
    settings = {"temperature": 2.5, "top_k": 30, "top_p": 0.875, "min_p": 2**-7, "max_tokens": 8}
    settings |= {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.25}
    settings |= {"logit_bias": {TOKENS[0]: -2.0}, "min_tokens": 3, "stop_token_ids": [TOKENS[1]]}
    responses = list(server.generate(PROMPT, stream=stream, n=3, seed=7, **settings))
    ends = {r.complete.index: r.complete.output_ids for r in responses if r.HasField("complete")}
    assert stream == (len(responses) > 3)
    assert ends == {
        index: oracle.decode(golden().target, PROMPT, SamplingParams(seed=7 + index, **settings))
        for index in range(3)
    }


def test_zeros_are_unset_and_an_absent_temperature_is_one(server):
    zeros = {"top_p": 0, "repetition_penalty": 0, "n": 0, "temperature": None}
    expected = oracle.decode(golden().target, [3], SamplingParams(seed=5, max_tokens=16))
    assert expected != oracle.decode(
        golden().target, [3], SamplingParams(temperature=0, max_tokens=16)
    )
    assert answer(server.generate([3], seed=5, **zeros)).output_ids == expected


def test_a_seed_of_minus_one_is_random(server):
    calls = [server.generate([3], seed=-1, temperature=100) for _ in range(2)]
    assert answer(calls[0]).output_ids != answer(calls[1]).output_ids


def test_a_top_k_of_minus_one_is_off_even_when_cast_to_unsigned(server):
    answers = [answer(server.generate([3], seed=5, temperature=9, top_k=k)) for k in (0, 2**32 - 1)]
    assert answers[0].output_ids == answers[1].output_ids


def test_draft_tokens_are_those_made_and_not_the_room_for_them(server, engine, monkeypatch):
    """The device's count is tested with the engine. Here each round makes one draft fewer."""
    add_round = Request.add_round
    monkeypatch.setattr(Request, "add_round", lambda *given: add_round(*given[:3], given[3] - 1))
    rounds = CASE["accepted"][:6]
    end = answer(server.generate(PROMPT, max_tokens=1 + len(rounds) + sum(rounds)))
    assert end.spec_draft_tokens == 2 * len(rounds)
    assert server.metrics()["vllm:spec_decode_num_draft_tokens_total"] == 2 * len(rounds)


def test_log_probabilities_equal_a_teacher_forced_pass(server):
    responses = list(server.generate(PROMPT, stream=True, n=2, logprobs=3, prompt_logprobs=2))
    text, start = PROMPT + TOKENS[:16], len(PROMPT) - 1
    rows = oracle.log_softmax(oracle.all_logits(golden().target, text))[:-1]
    chosen, order = rows[np.arange(len(rows)), text[1:]], np.argsort(-rows, axis=1)
    for index in range(2):
        chunks = [r.chunk for r in responses if r.HasField("chunk") and r.chunk.index == index]
        (end,) = (
            r.complete for r in responses if r.HasField("complete") and r.complete.index == index
        )
        output, scored = end.output_logprobs, chunks[0].input_logprobs
        assert [
            p for c in chunks for p in c.output_logprobs.token_logprobs
        ] == output.token_logprobs
        np.testing.assert_allclose(output.token_logprobs, chosen[start:], atol=1e-4)
        assert [top.token_ids for top in output.top_logprobs] == order[start:, :3].tolist()
        tops = [top.values for top in output.top_logprobs]
        np.testing.assert_allclose(tops, -np.sort(-rows[start:])[:, :3], atol=1e-4)

        assert scored == end.input_logprobs
        assert not any(chunk.HasField("input_logprobs") for chunk in chunks[1:])
        first, *rest = scored.token_logprobs
        assert scored.token_ids == PROMPT
        assert not first.HasField("value")
        np.testing.assert_allclose([each.value for each in rest], chosen[:start], atol=1e-4)
        assert [top.token_ids for top in scored.top_logprobs] == [[], *order[:start, :2].tolist()]


def test_a_stop_is_named(server):
    by_text = answer(server.generate(PROMPT, stop=[text_of(TOKENS[2:4])]))
    assert (by_text.output_ids, by_text.finish_reason) == (TOKENS[:4], "stop")
    assert by_text.matched_stop_str == text_of(TOKENS[2:4])
    by_id = answer(server.generate(PROMPT, stop_token_ids=[TOKENS[2]]))
    assert (by_id.output_ids, by_id.matched_token_id) == (TOKENS[:3], TOKENS[2])


def test_a_special_token_can_be_a_stop_string_unless_it_is_skipped(server, engine):
    tokenizer, special = load_tokenizer(engine.loaded.tokenizer.folder), text_of(TOKENS[:1])
    tokenizer.backend.add_special_tokens({"pad_token": special})
    engine.loaded = replace(engine.loaded, tokenizer=tokenizer)
    assert answer(server.generate(PROMPT, stop=[special])).output_ids == TOKENS[:1]
    skipped = server.generate(PROMPT, stop=[special], skip_special_tokens=True)
    assert answer(skipped).output_ids == TOKENS[:16]


def test_a_model_with_no_tokenizer_takes_only_token_ids(server, engine):
    engine.rules = replace(engine.rules, tokenizer=None)
    engine.loaded = replace(engine.loaded, tokenizer=None)
    assert answer(server.generate(PROMPT)).output_ids == TOKENS[:16]
    assert server.stub.GetModelInfo(vllm.GetModelInfoRequest()).tokenizer_path == ""
    with status("INVALID_ARGUMENT", "no tokenizer"):
        list(server.generate("Hi"))
    with status("FAILED_PRECONDITION"):
        list(server.stub.GetTokenizer(common.GetTokenizerRequest()))


def test_text_is_tokenised_and_a_prompt_is_truncated_from_the_left(server):
    expected = answer(server.generate(ids_of("Hello"))).output_ids
    assert answer(server.generate("Hello")).output_ids == expected
    assert (
        answer(server.generate([9] * 9 + PROMPT, truncate_prompt_tokens=16)).output_ids
        == TOKENS[:16]
    )
    call = server.generate([9] * 600, truncate_prompt_tokens=-1, max_tokens=500, stream=True)
    assert next(call).chunk.prompt_tokens == 512 - 500
    call.cancel()


@pytest.mark.parametrize(
    "extra",
    [
        {"sampling_params": {"structural_tag": "{}"}},
        {"mm_inputs": {"mm_hashes": ["a"]}},
        {"media_refs": {"items": [{"url": "data:,"}]}},
        {"kv_transfer_params_json": "{}"},
        b"\xf8\x07\x01",  # field 127, as a newer protocol might send
        b"\x12\x03\xf8\x07\x01",  # the same, inside `tokenized`
    ],
    ids=str,
)
def test_what_is_not_applied_is_unimplemented(server, extra):
    request = message(PROMPT)
    data = extra if isinstance(extra, bytes) else vllm.GenerateRequest(**extra).SerializeToString()
    request.MergeFromString(data)
    with status("UNIMPLEMENTED", "is not supported"):
        list(server.stub.Generate(request))


def test_embed_is_unimplemented(server):
    with status("UNIMPLEMENTED"):
        server.stub.Embed(vllm.EmbedRequest())


def test_abort_ends_running_and_queued_samples_and_no_others(server, engine):
    engine.hold()
    doomed = server.generate(PROMPT, request_id="doomed", n=3, max_tokens=400)
    until(lambda: server.load().num_total_reqs == 3)
    engine.take(8)
    spared = server.generate(PROMPT, request_id="spared")
    until(lambda: server.load().num_total_reqs == 4)
    server.stub.Abort(vllm.AbortRequest(request_ids=["doomed", "unknown"]))
    ends = [response.complete for response in doomed]
    assert [(end.index, end.finish_reason) for end in ends] == [(i, "abort") for i in range(3)]
    assert ends[0].output_ids == TOKENS[: max(len(ends[0].output_ids), 1)]
    engine.release()
    assert answer(spared).output_ids == TOKENS[:16]


def test_the_cache_is_flushed_only_when_idle(server, engine):
    assert [answer(server.generate(PROMPT)).cached_tokens for _ in range(2)] == [0, 15]
    assert server.load().cache_hit_rate == 15 / 32
    engine.hold()
    call = server.generate(PROMPT)
    until(lambda: server.load().num_total_reqs)
    assert not server.stub.FlushCache(common.FlushCacheRequest()).success
    with status("DEADLINE_EXCEEDED", "in flight"):
        server.stub.FlushCache(common.FlushCacheRequest(timeout_s=0.01))
    patient = server.stub.FlushCache.future(common.FlushCacheRequest(timeout_s=100))
    engine.release()
    assert patient.result().success
    assert answer(call).cached_tokens == 15
    after = answer(server.generate(PROMPT))
    assert (after.cached_tokens, after.output_ids) == (0, TOKENS[:16])


def test_the_model_and_the_load_are_described(server, engine):
    info = server.stub.GetModelInfo(vllm.GetModelInfoRequest())
    assert (info.served_model_name, info.model_type) == ("tiny", "llama")
    assert (info.vocab_size, info.max_context_length) == (96, 512)
    assert json.loads(info.default_sampling_params_json) == {"top_k": 1}

    engine.hold()
    call = server.generate([1, 2], n=3)
    until(lambda: server.load().num_waiting_reqs == 3)
    engine.take(1)
    load = server.load()
    assert (load.num_running_reqs, load.num_waiting_reqs, load.max_running_requests) == (2, 1, 2)
    assert (load.num_used_tokens, load.num_waiting_uncached_tokens) == (2 * 4, 2)
    assert load.token_usage == pytest.approx(8 / load.max_total_num_tokens)
    assert server.open_calls() == 1
    call.cancel()


def test_the_tokenizer_comes_as_a_zip_with_its_fingerprint(server, settings, monkeypatch):
    monkeypatch.setattr(vllm_service, "ARCHIVE_CHUNK_BYTES", 500)
    chunks = list(server.stub.GetTokenizer(common.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert {chunk.sha256 for chunk in chunks[:-1]} == {""}
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    archive, files = zipfile.ZipFile(io.BytesIO(data)), Path(settings["model"]).glob("*.json")
    assert {name: archive.read(name) for name in archive.namelist()} == {
        file.name: file.read_bytes() for file in files
    }
