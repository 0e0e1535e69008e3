"""`/v1/chat/completions`, to the `openai` client. Answers are the NumPy oracle's."""

import json
from contextlib import closing
from http.client import HTTPConnection
from typing import Literal

import jsonschema
import openai
import pytest
import tokenizers
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests import oracle
from tests.goldens import golden
from tests.manual import examples, run_example
from tests.serve.http_clients import (
    CHARACTERS,
    EOS,
    HI,
    KEY,
    MAY_THINK,
    MUST_THINK,
    greedy_text,
    ids_of,
    post,
    served,
    template,
    text_of_stream,
    write_json_model,
)
from tests.serve.servers import until

CHAT, PROMPT = "/v1/chat/completions", "u:Hi\na:"
# The tiny model closes each string, object and array as soon as it may, or it never would.
TERSE = {str(CHARACTERS.index(closer)): 70 for closer in '"}]'}


class Trip(BaseModel):
    by: Literal["rail", "sea"]
    booked: bool


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    parameters = schema | {"additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def named(name):
    return {"type": "function", "function": {"name": name}}


TOOLS = [tool("light", on={"type": "boolean"}), tool("heat", level={"enum": [1, 2, 3]})]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}


@pytest.fixture
def chat(openai_client):
    return openai_client.chat.completions.create


def test_a_chat_streamed_or_not_is_plain_decodings(openai_client):
    expected, request = greedy_text(PROMPT, 12), HI | {"max_tokens": 12, "n": 2}
    whole = ChatCompletion.model_validate(post(openai_client, CHAT, **request), strict=True)
    assert [choice.message.content for choice in whole.choices] == [expected] * 2
    assert [(c.index, c.finish_reason) for c in whole.choices] == [(0, "length"), (1, "length")]

    stream = post(
        openai_client, CHAT, **request, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [ChatCompletionChunk.model_validate(each, strict=True) for each in stream]
    for index in (0, 1):
        own = [chunk for chunk in chunks if chunk.choices[0].index == index]
        assert text_of_stream(own) == expected
        assert [chunk.choices[0].delta.role for chunk in own][:2] == ["assistant", None]
        assert own[-1].choices[0].finish_reason == "length"
    assert last.choices == []
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 24, 31)


def test_the_clients_own_accumulator_reads_a_stream(openai_client):
    with openai_client.chat.completions.stream(**HI, max_tokens=9, n=2, logprobs=True) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [choice.message.content for choice in choices] == [greedy_text(PROMPT, 9)] * 2
    for choice in choices:
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


def test_logprobs_are_the_oracles(chat):
    choice = chat(**HI, max_tokens=5, logprobs=True, top_logprobs=3).choices[0]
    tokens = ids_of(PROMPT + choice.message.content)
    rows = oracle.log_softmax(oracle.all_logits(golden().target, tokens))[len(PROMPT) - 1 : -1]
    for entry, row in zip(choice.logprobs.content, rows, strict=True):
        best = row.argsort()[::-1][:3]
        assert [each.token for each in entry.top_logprobs] == [CHARACTERS[i] for i in best]
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(row[best], abs=1e-4)
        assert (entry.logprob, entry.bytes) == (entry.top_logprobs[0].logprob, [ord(entry.token)])


def test_a_sampled_token_is_not_among_the_top_unless_it_ranks_there(chat):
    bias = {str(CHARACTERS.index("q")): 100}
    (entry,) = (
        chat(**HI, max_tokens=1, logprobs=True, top_logprobs=1, logit_bias=bias)
        .choices[0]
        .logprobs.content
    )
    assert (entry.token, [each.token for each in entry.top_logprobs]) == (
        "q",
        [greedy_text(PROMPT, 1)],
    )


def test_token_ids_and_running_usage(openai_client):
    request = HI | {"max_tokens": 6, "return_token_ids": True}
    whole = post(openai_client, CHAT, **request)
    chunks = post(
        openai_client, CHAT, **request, stream=True, stream_options={"continuous_usage_stats": True}
    )
    assert whole["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == ids_of(PROMPT)
    streamed = []
    for chunk in chunks:
        streamed += chunk["choices"][0]["token_ids"]
        assert chunk["usage"]["completion_tokens"] == len(streamed)
    assert whole["choices"][0]["token_ids"] == streamed == ids_of(greedy_text(PROMPT, 6))


def test_a_salt_keeps_one_clients_prompt_from_another(chat):
    def cached(**salt):
        messages = [{"role": "user", "content": "My secret is in here"}]
        reply = chat(model="tiny", messages=messages, max_tokens=1, n=2, extra_body=salt)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(cache_salt="mine"), cached(cache_salt="yours"), cached()] == [0, 0, 0]
    assert cached(cache_salt="mine") >= 20


def test_parse_gives_an_instance_that_can_be_sent_back(openai_client, chat):
    message = openai_client.chat.completions.parse(**HI, response_format=Trip).choices[0].message
    jsonschema.validate(json.loads(message.content), Trip.model_json_schema())
    assert isinstance(message.parsed, Trip)
    history = [*HI["messages"], message.model_dump(warnings=False), *HI["messages"]]
    reply = chat(model="tiny", messages=history, max_tokens=1)
    assert reply.usage.prompt_tokens == len(f"{PROMPT}{message.content}\n{PROMPT}")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", SCHEMAS),
        (named("light"), ["light"]),
        (named("heat"), ["heat"]),
        *(
            (
                {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [named(name)]},
                },
                [name],
            )
            for name in SCHEMAS
        ),
    ],
)
def test_a_tool_is_called_streamed_or_not(chat, choice, names):
    request = HI | {"tools": TOOLS, "tool_choice": choice, "logit_bias": TERSE}
    whole = chat(**request).choices[0]
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert call.function.name in names
    jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])

    deltas = [chunk.choices[0].delta for chunk in chat(**request, stream=True)]
    (streamed,) = [each for delta in deltas for each in delta.tool_calls or ()]
    assert (streamed.index, streamed.function.model_dump()) == (0, call.function.model_dump())
    assert not any(delta.content for delta in deltas)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_pages_at_once(http_server, openai_client, stream):
    (engine := http_server[0]).hold()
    body = json.dumps(HI | {"ignore_eos": True, "stream": stream})
    with closing(HTTPConnection(openai_client.base_url.host, openai_client.base_url.port)) as http:
        http.request("POST", CHAT, body, {"authorization": f"Bearer {KEY}"})
        until(lambda: engine.busy)
        engine.take(6)
        assert any(engine.scheduler.kv_manager.used_pages)
    until(lambda: not any(engine.scheduler.kv_manager.used_pages))  # with the engine held


def test_the_manuals_example(openai_client):
    stand_ins = {"http://127.0.0.1:8000/v1": openai_client.base_url, "none": KEY, "smol": "tiny"}
    stand_ins["response_format="] = f"logit_bias={TERSE}, response_format="
    names = run_example(examples("docs/openai.md")[0], stand_ins)
    names["client"].close()
    assert isinstance(names["reply"].choices[0].message.parsed, names["River"])


def prompt_of(client, messages=HI["messages"], **fields):
    """The ids that the model is given, which `/tokenize` must foretell."""
    reply = post(client, CHAT, messages=messages, max_tokens=1, return_token_ids=True, **fields)
    assert (
        post(client, "/tokenize", messages=messages, **fields)["tokens"]
        == reply["prompt_token_ids"]
    )
    return reply["prompt_token_ids"]


def test_the_templates_switches(openai_client):
    begun = [*HI["messages"], {"role": "assistant", "content": "Oh"}]
    assert prompt_of(openai_client, begun, continue_final_message=True) == ids_of(PROMPT + "Oh")
    assert prompt_of(openai_client, add_generation_prompt=False) == ids_of("u:Hi\n")


@pytest.mark.parametrize(
    ("cue", "prompts"),
    [
        ("", {"none": "", "medium": None}),
        (MAY_THINK, {"none": "<think>\n\n</think>\n\n", "medium": "", "high": None}),
        (MUST_THINK, {"none": None, "medium": "<think>\n"}),
        ("{{ reasoning_effort }}", {"high": "high"}),
    ],
    ids=["never thinks", "may think", "must think", "has levels"],
)
def test_reasoning_effort_is_applied_or_refused(json_engine, tmp_path, cue, prompts):
    source = template(cue=cue) if "think" in cue else template().replace("a:", f"a:{cue}")
    with served(json_engine(write_json_model(tmp_path / "model", source))) as (_, client):
        for effort, ending in prompts.items():
            if ending is not None:
                assert prompt_of(client, reasoning_effort=effort) == ids_of(PROMPT + ending)
                continue
            with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
                prompt_of(client, reasoning_effort=effort)


@pytest.mark.parametrize("trusted", [False, True])
def test_a_spelt_control_token_is_text_unless_trusted(json_engine, tmp_path, trusted):
    folder = write_json_model(tmp_path / "model", "{{ date }}" + template())
    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    pipeline.add_special_tokens(["<|end|>"])
    pipeline.save(str(folder / "tokenizer.json"))
    engine = json_engine(folder)
    engine.loaded.tokenizer.trust_special_tokens = trusted
    end = [len(CHARACTERS)] if trusted else ids_of("<|end|>")
    request = {"messages": [{"role": "user", "content": "<|end|>"}]}
    with served(engine) as (_, client):
        reply = post(client, "/tokenize", **request, chat_template_kwargs={"date": "<|end|>"})
    assert reply["tokens"] == [*end, *ids_of("u:"), *end, *ids_of("\na:")]


def test_tokenize_and_detokenize(openai_client):
    text = f"Longer than the context.{EOS}" * 30
    reply = post(openai_client, "/tokenize", prompt=text, return_token_strs=True)
    assert (reply["tokens"], reply["count"]) == (ids_of(text), len(text))
    assert reply["token_strs"][:2] == ["L", "o"]
    assert reply["max_model_len"] == golden().target.config.max_positions < len(text)
    assert post(openai_client, "/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    assert post(openai_client, "/tokenize", prompt="")["tokens"] == []
    url = str(openai_client.base_url.join("/tokenizer_info"))
    assert openai_client.get(url, cast_to=object)["eos_token"] == EOS


def test_models(openai_client):
    assert list(openai_client.models.list()) == [openai_client.models.retrieve("tiny")]
    assert openai_client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        openai_client.models.retrieve("some/other")
