"""`eaglejax.v1`, its client, and `bench --server`."""

import json
from dataclasses import fields, replace
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_tools import protoc
from tokenizers.processors import TemplateProcessing

from eaglejax import EaglejaxError, SamplingParams
from eaglejax.cli.flags import ModelFlags
from eaglejax.cli.main import run
from eaglejax.engine.engine import Engine
from eaglejax.serve import v1
from eaglejax.serve.bench import Answer, Latency, ServedSpeed
from eaglejax.serve.client import Client, request_for
from eaglejax.tokenizer.tokenizer import load_tokenizer
from tests import oracle
from tests.goldens import golden, ids_of, overflowing_at, text_of
from tests.manual import examples, run_example
from tests.serve.servers import Running, answer, status, until

ROOT = Path(__file__).parents[2]
CASE = golden().prompts[1]
PROMPT = {"prompt_token_ids": CASE["prompt_token_ids"]}


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


def joined(responses, field):
    return [item for response in responses for item in getattr(response, field)]


def test_the_stored_descriptors_are_those_of_the_proto(tmp_path):
    source, fresh = ROOT / "eaglejax/serve/v1.proto", tmp_path / "v1.binpb"
    assert protoc.main(["protoc", f"-I{ROOT}", f"-o{fresh}", str(source)]) == 0
    stored = FileDescriptorSet.FromString(source.with_suffix(".binpb").read_bytes())
    assert stored == FileDescriptorSet.FromString(fresh.read_bytes()), "see the top of v1.proto"


def test_reflection_describes_both_services(server):
    database = ProtoReflectionDescriptorDatabase(server.channel)
    pool = DescriptorPool(database)
    methods = {
        name: {method.name for method in pool.FindServiceByName(name).methods}
        for name in database.get_services()
    }
    assert methods["eaglejax.v1.Generator"] == {"Generate", "Describe"}
    assert "Abort" in methods["vllm.grpc.engine.VllmEngine"]
    assert "Check" in methods["grpc.health.v1.Health"]


def assert_streams(client, case):
    rounds, prompt = case["accepted"][:6], {"prompt_token_ids": case["prompt_token_ids"]}
    tokens = case["token_ids"][: 1 + len(rounds) + sum(rounds)]
    responses = list(client.stream(prompt, SamplingParams(temperature=0, max_tokens=len(tokens))))
    assert "".join(joined(responses, "text")) == text_of(tokens)
    assert joined(responses, "accepted") == rounds
    assert [r.finish_reason for r in responses] == [""] * (len(responses) - 1) + ["length"]
    assert responses[-1].prompt_tokens == len(case["prompt_token_ids"])


def test_the_stream_has_text_and_each_rounds_acceptance(client):
    assert_streams(client, CASE)


@pytest.mark.exhaustive
def test_a_block_head_is_served_with_the_golden_acceptance(settings):
    block = golden("dflash-original")
    head = {"model": str(block.folder / "head"), "num_speculative_tokens": block.depth}
    flags = ModelFlags(**settings | {"speculative_config": head, "max_num_batched_tokens": 12})
    with Running(lambda: Engine(*flags.load())) as running, Client(running.address) as client:
        running.ready()
        assert_streams(client, block.prompts[1])


@pytest.mark.parametrize(
    ("prompt", "text"), [("Hi", "Hi"), ([{"role": "user", "content": "Hi"}], "u:Hi\na:")]
)
def test_text_and_messages_are_tokenised(client, prompt, text):
    params = SamplingParams(temperature=1.5, seed=3, max_tokens=12, logit_bias={5: 1.5})
    expected = oracle.decode(golden().target, ids_of(text), params)
    assert joined(client.stream(prompt, params), "token_ids") == expected


def test_bans_and_truncation_reach_the_engine(client):
    allowed, kept = set(ids_of("abc")), ids_of("Hello")
    free = SamplingParams(seed=3, max_tokens=12)
    params = replace(free, allowed_token_ids=allowed, bad_words=["b"], truncate_prompt_tokens=5)
    expected = oracle.decode(golden().target, kept, free, allowed=lambda _: ids_of("ac"))
    for prompt in ("x" * 99_999 + "Hello", {"prompt_token_ids": [9] * 999 + kept}):
        responses = list(client.stream(prompt, params))
        assert (joined(responses, "token_ids"), responses[-1].prompt_tokens) == (expected, 5)
    with pytest.raises(EaglejaxError, match="allowed_token_ids may have at most 96 entries"):
        list(client.stream("Hi", replace(free, allowed_token_ids=[0] * 97)))


def test_a_stop_string_and_a_special_token_are_shown_on_request(client, engine):
    first, *rest = CASE["token_ids"][:4]
    tokenizer = load_tokenizer(engine.loaded.tokenizer.folder)
    tokenizer.backend.add_special_tokens({"pad_token": text_of([first])})
    engine.rules = replace(engine.rules, tokenizer=tokenizer)
    params = SamplingParams(temperature=0, max_tokens=9, stop=text_of(rest[1:]))
    for switches, shown in [
        ({}, rest[:1]),
        ({"include_stop_str_in_output": True}, rest),
        ({"skip_special_tokens": False}, [first, rest[0]]),
    ]:
        responses = client.stream(PROMPT, replace(params, **switches))
        assert "".join(joined(responses, "text")) == text_of(shown)


def test_the_client_sends_every_field_or_refuses_it_and_no_newer_one_unasked():
    wire = {field.name: field.number for field in v1.SamplingParams.DESCRIPTOR.fields}
    for name in {field.name for field in fields(SamplingParams)} - wire.keys():
        with pytest.raises(EaglejaxError, match=r"max_length|log-probabilities"):
            request_for("Hi", SamplingParams(**{name: 1}))
    sent = request_for("Hi", SamplingParams()).sampling_params.ListFields()
    assert max(field.number for field, _ in sent) < wire["skip_special_tokens"]


def test_a_calls_arguments_are_sent_as_they_were_written():
    calls = [{"function": {"name": "f", "arguments": '{"a":1}'}}]
    request = request_for([{"role": "assistant", "tool_calls": calls}], None)
    assert json.loads(request.messages[0].tool_calls_json) == calls


def test_the_example_in_the_docs(server, capsys):
    run_example(
        examples("docs/serving.md#the-text-service")[0], {"127.0.0.1:50051": server.address}
    )
    params = SamplingParams(temperature=0, max_tokens=32)
    expected = oracle.decode(golden().target, ids_of("u:Name three rivers.\na:"), params)
    assert capsys.readouterr().out == text_of(expected)


def test_the_thinking_switch_reaches_the_template(client, engine, monkeypatch):
    monkeypatch.setattr(engine.loaded.tokenizer.backend, "chat_template", "{{ enable_thinking }}")
    messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1)
    for switch in (True, False):
        (response,) = client.stream(messages, params, enable_thinking=switch)
        assert response.prompt_tokens == len(str(switch))


def test_tools_calls_and_parts_reach_the_template_as_they_do_in_the_library(
    client, engine, monkeypatch
):
    template = "{{ tools | tojson }}{% for m in messages %}{{ m | dictsort | tojson }}{% endfor %}"
    tokenizer, seen = engine.loaded.tokenizer, []
    monkeypatch.setattr(tokenizer.backend, "chat_template", template)
    monkeypatch.setattr(tokenizer, "encode", lambda text, **_: seen.append(text) or [1])
    tools = [{"z": 1, "a": 2.5}]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": "{}"}}]}
        | {"annotations": [], "refusal": None},
        {"role": "tool", "content": "3", "tool_call_id": "7"},
    ]
    list(client.stream(messages, SamplingParams(max_tokens=1), tools=tools))
    assert seen == [
        '[{"z": 1, "a": 2.5}][["content", "a\\nb"], ["role", "user"]]'
        '[["content", ""], ["role", "assistant"], '
        '["tool_calls", [{"function": {"arguments": {}}}]]]'
        '[["content", "3"], ["role", "tool"], ["tool_call_id", "7"]]'
    ]


def test_text_gets_the_tokenizers_first_token_and_a_chat_gets_no_second_one(
    client, server, engine, monkeypatch
):
    first = TemplateProcessing(single="u $A", special_tokens=[("u", ids_of("u")[0])])
    monkeypatch.setattr(engine.loaded.tokenizer.backend.backend_tokenizer, "post_processor", first)
    params, chat = SamplingParams(temperature=0, max_tokens=4), [{"role": "user", "content": "Hi"}]
    for prompt, text in [("Hi", "uHi"), (chat, "u:Hi\na:")]:
        responses = list(client.stream(prompt, params))
        assert responses[-1].prompt_tokens == len(text)
        assert joined(responses, "token_ids") == oracle.decode(
            golden().target, ids_of(text), params
        )
    assert answer(server.generate("Hi", max_tokens=1)).prompt_tokens == 3


def test_seeds_keep_all_64_bits_and_minus_one_is_off(client, engine):
    def sample(seed):
        params = SamplingParams(temperature=100, top_k=-1, seed=seed, max_tokens=12)
        return tuple(joined(client.stream(PROMPT, params), "token_ids"))

    submit, arrived = engine.submit, []
    engine.submit = lambda requests: (arrived.append(requests[0].params.seed), submit(requests))
    seeds = [5, 5 + 2**32, 2**63 - 1, 2**63 + 5, -2]
    samples = list(map(sample, seeds))
    assert [seed % 2**64 for seed in arrived] == [seed % 2**64 for seed in seeds]
    assert (len(set(samples)), sample(seeds[2])) == (len(seeds), samples[2])
    assert sample(-1) != sample(-1)


def test_a_prefix_is_shared_only_under_one_salt(client):
    params = SamplingParams(max_tokens=1)
    ends = [list(client.stream(PROMPT, params, cache_salt=s)) for s in ("a", "b", None, "a")]
    assert [end.cached_tokens for (end,) in ends] == [0, 0, 0, 15]


def test_a_long_text_of_few_tokens_is_not_refused(client):
    (response,) = client.stream("~" * 50_000 + "Hi", SamplingParams(max_tokens=1))  # ~ has no token
    assert response.prompt_tokens == 2


def test_a_stop_string_is_named_and_left_out(client):
    stop = text_of(CASE["token_ids"][3:5])
    responses = list(client.stream(PROMPT, SamplingParams(temperature=0, stop=stop)))
    assert "".join(joined(responses, "text")) == text_of(CASE["token_ids"][:3])
    assert responses[-1].stop_string == stop


def test_with_no_settings_the_models_own_apply_and_leaving_cancels(client, server, engine):
    engine.hold()
    engine.allowed = 24  # enough even if the engine finds that drafts do not pay
    tokens = []
    for response in client.stream(PROMPT):  # its generation_config.json says top_k 1
        if len(tokens := tokens + list(response.token_ids)) >= 16:
            assert server.load().num_total_reqs == 1
            break
    assert tokens[:16] == CASE["token_ids"][:16]
    until(lambda: server.load().num_total_reqs == 0)


@pytest.mark.parametrize(
    ("prompt", "options", "problem"),
    [
        ("", {}, "exactly one of"),
        ({"prompt": "a", "prompt_token_ids": [1]}, {}, "exactly one of"),
        ("a", {"enable_thinking": False}, "needs messages"),
        ([{"role": "user", "content": ""}] * 4097, {}, "at most 4096 messages"),
        ("a" * 9000, {}, "far exceeds"),
        ([{"role": "user", "content": "a" * 9000}], {}, "far exceeds"),
        ([{"role": "user", "content": "a", "tools": "x"}], {}, "cannot be sent"),
        ([{"role": "user"}], {}, "has no 'content'"),
        ("a", {"tools": [{}]}, "needs messages"),
        ("a", {"cache_salt": ""}, "non-empty"),
        ({"prompt": "a", "tools_json": "["}, {}, "not valid JSON"),
        ("a", {"sampling_params": SamplingParams(seed=2**64 - 1)}, "would be -1"),
        ("a", {"sampling_params": {"max_tokens": 2}}, "expected SamplingParams"),
        ("a", {"sampling_params": SamplingParams(logprobs=1)}, "VllmEngine"),
    ],
    ids=range(14),
)
def test_a_wrong_request_is_one_line(client, prompt, options, problem):
    with pytest.raises(EaglejaxError, match=problem):
        list(client.stream(prompt, **options))


def test_an_unknown_field_of_a_chat_message_is_not_ignored(server):
    request = v1.GenerateRequest(messages=[{"role": "user", "content": "Hi"}])
    request.messages[0].MergeFromString(b"\xf8\x07\x01")
    with status("UNIMPLEMENTED", "is not supported"):
        list(v1.method(server.channel, "Generate")(request))


def test_bench_times_a_server(server, tmp_path, capsys):
    (prompts := tmp_path / "prompts.jsonl").write_text(f'"Hi"\n{json.dumps(PROMPT)}\n')
    bench = ["bench", "--server", server.address, "--prompts", str(prompts), "--max-tokens", "6"]
    assert run([*bench, "--concurrency", "1", "--concurrency", "2", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(r["concurrency"], r["requests"], r["tokens"]) for r in results] == [
        (1, 4, 24),
        (2, 8, 48),
    ]
    assert run(bench) == 0
    assert "First token, median / p99" in capsys.readouterr().out
    assert run([*bench, "--dtype", "float32"]) == 2
    assert "leave out model flags" in capsys.readouterr().err
    prompts.write_text('{"prompt": "Hi", "chat_template_kwargs": {"date": 1}}')
    assert run(bench) == 2
    assert "line 1: of chat_template_kwargs" in capsys.readouterr().err
    prompts.write_text('{"prompt_token_ids": [96]}')
    assert run(bench) == 2
    assert "outside the vocabulary" in capsys.readouterr().err


def test_benchs_figures():
    answers = [Answer([0, 0], float(i), [i / 10], 1, 10, 4) for i in range(101)]
    assert ServedSpeed.of(answers, 2, 8) == ServedSpeed(
        8, 101, 202, 101, Latency(50, 99), Latency(5, 9.9), 0.4
    )


def test_logits_that_are_not_finite_fail_that_call_alone(server, engine, client):
    sound = engine.loaded.target
    engine.replace_weights(overflowing_at(54, sound))
    try:
        for stream in (False, True):
            with status("INTERNAL", "logits for this request are not finite"):
                list(server.generate(golden().prompts[0]["prompt_token_ids"], stream=stream))
        with status("INTERNAL", "not finite"):
            list(client.stream({"prompt_token_ids": [54]}))
        assert (
            list(answer(server.generate(PROMPT["prompt_token_ids"])).output_ids)
            == CASE["token_ids"][:16]
        )
    finally:
        engine.replace_weights(sound)
