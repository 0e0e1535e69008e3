"""Bad clients hurt only themselves."""

import threading
import tracemalloc
import weakref

import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from benchmarks.soak_clients import BAD_MESSAGES, VLLM_GENERATE
from eaglejax.engine.prompts import Prompt
from eaglejax.serve import vllm_service
from eaglejax.serve.rpc import RpcError, refuse_unknown_fields
from tests.goldens import golden
from tests.serve.servers import PATIENCE, Running, answer, message, status, until

CASE = golden().prompts[1]
PROMPT, TOKENS = CASE["prompt_token_ids"], CASE["token_ids"]
SMALL_WINDOW = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 1024}
BULKY = message(PROMPT, stream=True, max_tokens=300, logprobs=20)


@pytest.mark.parametrize("how", ["cancel", "deadline", "disconnect"])
def test_leaving_frees_the_pages_and_the_queue_without_another_step(server, engine, how):
    engine.hold()
    engine.allowed = 6
    with server.connect() as channel:
        request = message(PROMPT, n=4, max_tokens=400, stream=True)
        call = VllmEngineStub(channel).Generate(request, 2 if how == "deadline" else PATIENCE)
        if how == "deadline":
            with status("DEADLINE_EXCEEDED"):
                list(call)
        else:
            until(lambda: engine.allowed == 0)
            assert server.load().num_used_tokens > 0
            call.cancel() if how == "cancel" else channel.close()
        until(lambda: (load := server.load()).num_total_reqs == load.num_used_tokens == 0)


def test_a_cancelled_call_leaves_the_middle_of_the_queue(server, engine):
    engine.hold()
    calls = []
    for count in range(1, 4):
        calls.append(server.generate(PROMPT))
        until(lambda count=count: server.load().num_waiting_reqs == count)
    calls.pop(1).cancel()
    until(lambda: server.load().num_waiting_reqs == 2)
    engine.release()
    assert [answer(call).output_ids for call in calls] == [TOKENS[:16]] * 2


def test_a_slow_reader_stalls_no_one_and_gets_its_rounds_merged(server, engine):
    with server.connect(**SMALL_WINDOW) as channel:
        slow = VllmEngineStub(channel).Generate(BULKY)
        first = next(slow)
        assert answer(server.generate(PROMPT)).output_ids == TOKENS[:16]
        until(lambda: not engine.busy)
        *chunks, last = first, *slow
    assert [t for each in chunks for t in each.chunk.token_ids] == last.complete.output_ids
    assert last.complete.output_ids[: len(TOKENS)] == TOKENS
    assert max(len(each.chunk.token_ids) for each in chunks) > 100


def test_a_reader_that_has_stopped_loses_its_place(engine):
    with Running(lambda: engine, write_seconds=0.2) as server:
        with server.ready().connect(**SMALL_WINDOW) as channel:
            stalled = VllmEngineStub(channel).Generate(BULKY)
            next(stalled)
            until(lambda: server.open_calls() == 0)
            with status("CANCELLED", "stopped reading"):
                list(stalled)
        assert answer(server.generate(PROMPT)).output_ids == TOKENS[:16]


def test_malformed_calls_are_refused_while_the_engine_is_held(server, engine, caplog):
    engine.hold()
    for data, code in BAD_MESSAGES:
        with status(code.name):
            list(server.channel.unary_stream(VLLM_GENERATE)(data, PATIENCE))
    for wrong, problem in [
        ({"request_id": "x" * 257}, "request_id"),
        ({"stop": ["x" * 257]}, "256 characters"),
        ({"stop_token_ids": [1] * 129}, "128 entries"),
        ({"logprobs": -1}, "logprobs"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 512}, "no room for a prompt"),
        ({"n": 7}, "at most 6"),  # no wait would make room for it
    ]:
        with status("INVALID_ARGUMENT", problem):
            list(server.generate(PROMPT, **wrong))
    assert {record.name for record in caplog.records} <= {"eaglejax.serve.request_log"}


def test_unknown_fields_are_not_listed_one_by_one():
    request = vllm.GenerateRequest.FromString(b"\xf8\x07\x01" * 100_000)
    tracemalloc.start()
    try:
        with pytest.raises(RpcError, match="is not supported"):
            refuse_unknown_fields(request)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * 300_000  # one copy of the message; an object for each field would be 8 MB


def test_long_messages_have_a_budget_that_spares_short_ones(server, engine, monkeypatch):
    monkeypatch.setattr("eaglejax.serve.calls.MAX_OPEN_BYTES", 100_100)
    long = message(PROMPT)
    long.tokenized.original_text = "a" * 100_000
    engine.hold()
    first = server.stub.Generate(long)
    until(server.open_calls)
    with status("RESOURCE_EXHAUSTED", "long messages"):
        list(server.stub.Generate(long, PATIENCE))
    short = server.generate(PROMPT, request_id="x" * 200)
    until(lambda: server.open_calls() == 2)
    engine.release()
    assert answer(first).output_ids == answer(short).output_ids == TOKENS[:16]
    assert answer(server.stub.Generate(long)).output_ids == TOKENS[:16]


def test_a_call_cancelled_before_it_is_tokenised_keeps_nothing(server, monkeypatch):
    read_params, kept, may_end = vllm_service.read_params, [], threading.Event()

    def watched_params(request):
        kept.append(weakref.ref(params := read_params(request)))
        return params

    def slow_token_ids(llm, request, params):
        may_end.wait(PATIENCE * 2)
        return Prompt(PROMPT)

    monkeypatch.setattr(vllm_service, "read_params", watched_params)
    monkeypatch.setattr(vllm_service, "read_token_ids", slow_token_ids)
    ahead = server.generate(PROMPT)
    until(server.open_calls)
    cancelled = server.generate(PROMPT)
    until(lambda: server.open_calls() == 2)
    cancelled.cancel()
    until(lambda: server.open_calls() == 1)
    until(lambda: kept[1]() is None)
    may_end.set()
    assert answer(ahead).output_ids == TOKENS[:16]


def test_a_full_queue_and_an_id_in_use_are_refused_until_they_clear(server, engine):
    engine.hold()
    first = server.generate(PROMPT, request_id="one", n=5, max_tokens=2)
    until(server.open_calls)
    with status("ALREADY_EXISTS"):
        list(server.generate(PROMPT, request_id="one"))
    with status("RESOURCE_EXHAUSTED", "6 samples"):
        list(server.generate(PROMPT, n=2))
    engine.release()
    assert len(list(first)) == 5
    assert len(list(server.generate(PROMPT, request_id="one", n=6, max_tokens=2))) == 6


def test_tokenising_a_huge_prompt_holds_up_no_other(server, engine, monkeypatch):
    tokenizer, began, may_end = engine.loaded.tokenizer, threading.Event(), threading.Event()
    encode = tokenizer.encode

    def slow_encode(text, **options):
        if len(text) > 1000:
            began.set()
            may_end.wait(PATIENCE)
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", slow_encode)
    huge = server.generate("a" * 100_000)
    aborted = server.generate("a" * 100_000, request_id="one", truncate_prompt_tokens=4)
    assert began.wait(PATIENCE)
    assert len(answer(server.generate("Hi", timeout=PATIENCE / 2)).output_ids) == 16
    until(lambda: server.open_calls() == 2)
    server.stub.Abort(vllm.AbortRequest(request_ids=["one"]))
    may_end.set()
    with status("INVALID_ARGUMENT", "far exceeds the context of 512"):
        list(huge)
    assert answer(aborted) == vllm.GenerateComplete(finish_reason="abort", prompt_tokens=4)
