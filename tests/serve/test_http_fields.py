"""Every field of a request is applied, or refused by name."""

import json
import re
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection

import hypothesis
import openai
import pytest
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from eaglejax import SamplingParams
from eaglejax.serve.http.chat import ChatRequest
from eaglejax.serve.http.completions import CompletionRequest
from tests import oracle
from tests.goldens import golden
from tests.serve.http_clients import (
    CHARACTERS,
    EOS,
    HI,
    KEY,
    greedy_text,
    ids_of,
    post,
    served,
    text_of,
    write_json_model,
)
from tests.serve.servers import PATIENCE

PROMPT = "u:Hi\na:"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {CHAT: HI, COMPLETIONS: {"prompt": PROMPT, "temperature": 0}}
EOS_ID, Q = CHARACTERS.index(EOS), CHARACTERS.index("q")
both_routes = pytest.mark.parametrize("route", BODIES)


def choice_of(client, route, **fields):
    (choice,) = post(client, route, **BODIES[route] | {"max_tokens": 12} | fields)["choices"]
    return choice | {"text": choice["message"]["content"]} if route == CHAT else choice


def oracles_text(prompt=PROMPT, **settings):
    params = SamplingParams(
        **{"temperature": 0, "max_tokens": 12, "stop_token_ids": [EOS_ID]} | settings
    )
    return text_of(
        oracle.decode(
            golden().target, ids_of(prompt), params, key=divmod((params.seed or 0) % 2**64, 2**32)
        )
    )


@both_routes
@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"seed": 5}, {"temperature": 1.5}),
        ({"temperature": 1.5, "seed": 5}, {"top_k": 2}),
        ({"temperature": 1.5, "seed": 5}, {"top_p": 0.3}),
        ({"temperature": 1.5, "seed": 5}, {"min_p": 0.6}),
        ({"temperature": 1.5, "seed": 5}, {"seed": 2**32 + 5}),
        ({"temperature": 1.5, "seed": 2**63 - 1}, {"seed": 2**64 - 2}),
        ({"temperature": 1.5, "seed": 5}, {"seed": -5}),
        ({}, {"logit_bias": {Q: 100}}),
        ({}, {"presence_penalty": -2}),
        ({}, {"frequency_penalty": -2}),
        ({}, {"repetition_penalty": 0.2}),
        ({"logit_bias": {EOS_ID: 100}}, {"min_tokens": 3}),
        ({}, {"max_tokens": 2}),
    ],
    ids=str,
)
def test_a_sampling_field_changes_the_answer_as_the_oracle_says(openai_client, route, given, field):
    expected = oracles_text(**given | field)
    assert expected != oracles_text(**given)
    assert choice_of(openai_client, route, **given | field)["text"] == expected


@both_routes
def test_the_fields_that_end_an_answer(openai_client, route):
    def ending(**fields):
        choice = choice_of(openai_client, route, **fields)
        return choice["text"], choice["finish_reason"], choice["stop_reason"]

    text = greedy_text(PROMPT, 12)
    stop, eos = text[4:6], {"logit_bias": {EOS_ID: 100}}
    before = text[: text.index(stop)]
    assert ending(stop=stop) == ending(stop=["never", stop]) == (before, "stop", stop)
    assert ending(stop=stop, include_stop_str_in_output=True) == (before + stop, "stop", stop)
    (token,) = ids_of(text[4])
    assert ending(stop_token_ids=[token]) == (text.partition(text[4])[0], "stop", token)
    assert ending(**eos) == ("", "stop", None)
    assert ending(**eos, ignore_eos=True) == ("", "length", None)
    assert ending(**eos, ignore_eos=True, skip_special_tokens=False) == (EOS * 12, "length", None)


@both_routes
def test_the_fields_that_limit_the_tokens(openai_client, route):
    def text(**fields):
        return choice_of(openai_client, route, **fields)["text"]

    first = greedy_text(PROMPT, 1)
    assert text(allowed_token_ids=ids_of("abc")) == greedy_text(PROMPT, 12, "abc")
    assert text(bad_words=[first]) == oracles_text(logit_bias={ids_of(first)[0]: -100})
    assert text(truncate_prompt_tokens=3) == oracles_text(PROMPT[-3:]) != oracles_text()


def test_truncation_lets_in_a_prompt_far_past_the_context(openai_client):
    long, fields = "word " * 20_000, {"truncate_prompt_tokens": 5, "max_tokens": 1}
    (choice,) = post(openai_client, COMPLETIONS, prompt=long, echo=True, **fields)["choices"]
    assert choice["text"][:5] == "word "
    reply = post(openai_client, CHAT, messages=[{"role": "user", "content": long}], **fields)
    assert reply["usage"]["prompt_tokens"] == 5


YES = {"const": "yes"}


@both_routes
@pytest.mark.parametrize(
    "field",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": YES}}},
        {"structured_outputs": {"choice": ['"yes"']}},
        {"json_schema": json.dumps(YES)},
        {"regex": '"yes"'},
        {"ebnf": r'root ::= "\"yes\""'},
        {"guided_json": YES},
        {"guided_regex": '"yes"'},
        {"guided_choice": ['"yes"']},
        {"guided_grammar": r'start: "\"yes\""'},
    ],
    ids=min,
)
def test_each_constraint_holds(openai_client, route, field):
    assert choice_of(openai_client, route, **field)["text"] == '"yes"'


@both_routes
def test_fields_that_ask_for_nothing_change_nothing(openai_client, route):
    fields = {"user": "me", "best_of": 1, "priority": 0, "length_penalty": 1.0, "echo": False}
    fields |= {"stop": [], "logit_bias": {}, "seed": None, "anything": None, "logprobs": None}
    fields |= {"response_format": {"type": "text"}, "use_beam_search": False, "bad_words": []}
    assert choice_of(openai_client, route, **fields)["text"] == greedy_text(PROMPT, 12)


@both_routes
def test_defaults_are_the_models(json_engine, tmp_path, route):
    engine = json_engine(write_json_model(tmp_path / "model"))
    defaults = {"temperature": 0, "repetition_penalty": 0.2, "max_tokens": 20}
    engine._engine.loaded = replace(engine.loaded, sampling_defaults=defaults)
    with served(engine) as (_, client):
        unset = choice_of(client, route, temperature=None, max_tokens=None)["text"]
        assert unset == oracles_text(repetition_penalty=0.2, max_tokens=20 if route == CHAT else 16)
        assert choice_of(client, route, repetition_penalty=1)["text"] == oracles_text()


def message(**keys):
    return {"messages": [{"role": "user", "content": "Hi", **keys}]}


REFUSED_EVERYWHERE = [
    ({"temprature": 1}, "temprature"),
    ({"best_of": 2}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"priority": 1}, "priority"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"seed": 2**64}, "seed"),
    ({"n": 7}, "n must be"),
    ({"stop": ["a", 1]}, "stop.1"),
    ({"stop": ["a"] * 33}, "stop"),
    ({"stop": "a" * 257}, "stop string"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"1000": 1}}, "logit_bias"),
    ({"cache_salt": ""}, "cache_salt"),
    ({"stream_options": {"ping": True}}, "stream_options.ping"),
    ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
    ({"regex": "a", "guided_choice": ["a"]}, "regex: it conflicts with guided_choice"),
    ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ({"structured_outputs": {"regexp": "a"}}, "structured_outputs: unknown"),
    ({"guided_json": {"type": "array", "uniqueItems": True}, "stream": True}, "uniqueItems"),
]
REFUSED = {
    COMPLETIONS: [
        ({"suffix": "end"}, "suffix"),
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "the prompt is empty"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [[1]] * 70_000}, "at most 65,536 choices"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt": [[1] * 500] * 200, "n": 4, "echo": True, "logprobs": 20}, "or stream"),
        ({"prompt": "a" * 2**21, "truncate_prompt_tokens": 8}, "too long"),
        ({"tools": [{}]}, "tools"),
    ],
    CHAT: [
        ({"messages": []}, "at least one message"),
        ({"messages": HI["messages"] * 4097}, "messages"),
        ({"messages": ["Hi"]}, "messages.0: Input should be an object"),
        ({"messages": [{"content": "Hi"}]}, "messages.0.role"),
        (message(content=[{"type": "image_url", "image_url": {"url": "a"}}]), "image_url"),
        (message(function_call={"name": "f"}), "messages.0.function_call"),
        (message(content="long " * 200), "too long"),
        ({"messages": [{"role": f"r{n}", "content": ""} for n in range(65)]}, "64 different roles"),
        ({"chat_template_kwargs": {f"v{n}": n for n in range(257)}}, "chat_template_kwargs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"tools": [{"type": "custom", "function": {"name": "f"}}]}, "tools.0.type"),
        ({"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name"),
        ({"chat_template": "Hi"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "Hi"}}, "chat_template_kwargs.chat_template"),
        ({"chat_template_kwargs": {"max_length": 1}}, "chat_template_kwargs.max_length"),
    ],
}


@both_routes
def test_refusals_name_their_field(openai_client, route):
    for fields, named in REFUSED_EVERYWHERE + REFUSED[route]:
        with pytest.raises(openai.BadRequestError) as caught:
            post(openai_client, route, **BODIES[route] | fields)
        assert named in caught.value.body["message"]
        assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("route", "ours", "theirs"),
    [
        (CHAT, ChatRequest, chat_create_params),
        (COMPLETIONS, CompletionRequest, completion_create_params),
    ],
    ids=["chat", "completions"],
)
def test_each_of_openais_fields_is_read_or_refused(openai_client, route, ours, theirs):
    for name in sorted(theirs.CompletionCreateParamsBase.__annotations__.keys() - ours.IGNORED):
        with pytest.raises(openai.BadRequestError) as caught:
            post(
                openai_client, route, **BODIES[route] | {name: 0.5 if name == "prompt" else [[{}]]}
            )
        assert caught.value.param.partition(".")[0] == name


def raw(client, method, route, body):
    url = client.base_url
    with closing(HTTPConnection(url.host, url.port, PATIENCE)) as http:
        http.request(method, route, body, {"authorization": f"Bearer {KEY}"})
        response = http.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize(
    ("method", "route", "body", "status", "problem"),
    [
        ("POST", CHAT, "", 400, "not valid JSON"),
        ("POST", CHAT, b"\xff", 400, "not valid JSON"),
        ("POST", CHAT, "[" * 5000, 400, "not valid JSON"),
        ("POST", CHAT, "[]", 400, "should be an object"),
        ("POST", COMPLETIONS, '{"prompt": "a", "prompt": "b"}', 400, "'prompt' is given twice"),
        ("POST", COMPLETIONS, '{"prompt": "a", "top_p": NaN}', 400, "top_p must be a finite"),
        ("POST", COMPLETIONS, r'{"prompt": "\ud800"}', 400, "(?i)unicode"),
        ("POST", COMPLETIONS, r'{"prompt": "a", "\ud800": 1}', 400, "not supported"),
        ("POST", COMPLETIONS, '{"prompt": "a", "model": "other"}', 404, "'other' does not exist"),
        ("POST", "/tokenize", "{}", 400, "give prompt or messages"),
        ("POST", "/tokenize", '{"prompt": "a", "tools": []}', 400, "tools: it is for a conv"),
        ("POST", "/detokenize", '{"tokens": [-1]}', 400, "outside the vocabulary"),
        ("POST", "/v1/embeddings", "{}", 501, "no embeddings"),
        ("GET", CHAT, None, 405, "Method Not Allowed"),
        ("GET", "/v2", None, 404, "Not Found"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_errors_have_openais_form(openai_client, method, route, body, status, problem):
    code, text = raw(openai_client, method, route, body)
    error = json.loads(text)["error"]
    assert (code, sorted(error)) == (status, ["code", "message", "param", "type"])
    assert re.search(problem, error["message"])


ATOMS = st.sampled_from(
    [None, True, 0, 1, -1, 10**30, 1e400, 0.5, "", "a", "\ud800", "user", "function"]
)
KEYS = st.sampled_from(
    ["type", "function", "name", "role", "content", "text", "1", "json", "\ud800"]
)
VALUES = st.recursive(
    ATOMS, lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYS, v, max_size=3), max_leaves=5
)


@pytest.mark.parametrize(("route", "kind"), [(CHAT, ChatRequest), (COMPLETIONS, CompletionRequest)])
def test_no_value_of_any_field_is_the_servers_fault(openai_client, route, kind):
    @hypothesis.settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @hypothesis.given(st.sampled_from(list(kind.model_fields)), VALUES)
    def check(name, value):
        body = json.dumps(BODIES[route] | {"max_tokens": 1, name: value})
        assert raw(openai_client, "POST", route, body)[0] in (200, 400, 404)

    check()
