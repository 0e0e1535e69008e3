"""The Responses API, through the `openai` client. Every reply and event must fit its types."""

import json
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from eaglejax import AsyncLLM, StructuredOutputsParams
from eaglejax.errors import EngineDeadError
from eaglejax.serve.http.responses import create
from tests.serve.http_clients import (
    CALLS,
    CHARACTERS,
    HI,
    MAY_THINK,
    greedy_text,
    served,
    template,
    write_json_model,
)
from tests.serve.raw_http import error_of, exchange, head
from tests.serve.servers import until

TEMPLATE = "{% for t in tools or [] %}t:{{ t.function.name }}{{ '\n' }}{% endfor %}" + template(
    CALLS["qwen"], MAY_THINK
).replace("}}:", "}}:{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}", 1)
PROMPT = "u:Hi\na:"
PARAMETERS = {
    "type": "object",
    "properties": {"n": {"type": "integer", "enum": [1]}},
    "required": ["n"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "name": name, "parameters": PARAMETERS} for name in "fg"]
CALL = CALLS["qwen"] % "f"
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def shared(json_engine, tmp_path_factory):
    engine = json_engine(write_json_model(tmp_path_factory.mktemp("responses") / "model", TEMPLATE))
    with served(engine) as (server, client):
        yield engine, server, client


@pytest.fixture
def client(shared):
    engine, server, client = shared
    yield client
    engine.release()
    until(lambda: not server.open_calls() and not engine.busy)


class Model:
    """Records the prompts that reach the engine. If `says` is set, that is the whole answer."""

    def __init__(self):
        self.prompts, self.says = [], None


@pytest.fixture
def model(monkeypatch):
    model, real_open = Model(), AsyncLLM.open

    def spy(llm, read, params, *arguments, **keywords):
        model.prompts.append("".join(CHARACTERS[token] for token in read().token_ids))
        if model.says is not None:
            forced = StructuredOutputsParams(choice=[model.says])
            params = replace(params, structured_outputs=forced)
        return real_open(llm, read, params, *arguments, **keywords)

    monkeypatch.setattr(AsyncLLM, "open", spy)
    return model


def body_of(fields):
    return {"model": "tiny", "input": "Hi", "temperature": 0} | fields


def whole(client, **fields):
    reply = client.post("/responses", body=body_of(fields), cast_to=object)
    return Response.model_validate(reply, strict=True)


def events_of(client, **fields):
    """Yield a stream's events, checking their types, names and numbers."""
    request = client.responses.with_streaming_response.create
    with request(stream=True, extra_body=body_of(fields)) as reply:
        lines = filter(None, reply.iter_lines())
        for number, (name, data) in enumerate(zip(lines, lines, strict=True)):
            event = EVENT.validate_json(data.removeprefix("data: "), strict=True)
            assert (name, event.sequence_number) == (f"event: {event.type}", number)
            yield event


def streamed(client, **fields):
    """Return a stream's last response, which its other events must add up to."""
    *events, last = events_of(client, **fields)
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == last.response.output
    for index, item in enumerate(done):
        deltas = [e for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        assert {each.output_index for each in deltas} <= {index}
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(each.delta for each in deltas) == text
    return last.response


@pytest.fixture(params=[whole, streamed])
def respond(request, client):
    return partial(request.param, client)


def calls_in(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [(call.name, json.loads(call.arguments)) for call in calls]


def test_the_answer_is_plain_decodings(respond):
    response = respond(max_output_tokens=12, metadata={"a": "é"}, user="me")
    assert response.output_text == greedy_text(PROMPT, 12)
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (7, 12, 19)
    assert (response.model, response.metadata, response.temperature) == ("tiny", {"a": "é"}, 0)


def test_sampling_is_a_chats(client):
    extras = {"seed": 2**63 + 1, "top_k": 20, "temperature": 1.5, "logit_bias": {"65": 2}}
    extras |= {"ignore_eos": True, "repetition_penalty": 1.2}
    chat = client.chat.completions.create(**HI, max_tokens=12, extra_body=extras)
    response = whole(client, max_output_tokens=12, **extras)
    assert response.output_text == chat.choices[0].message.content != greedy_text(PROMPT, 12)


def test_only_the_same_cache_salt_finds_a_cached_prompt(client):
    fields = {"input": "A prompt of some length", "max_output_tokens": 1}
    usages = [whole(client, cache_salt=salt, **fields).usage for salt in "aba"]
    assert [usage.input_tokens_details.cached_tokens > 0 for usage in usages] == [
        False,
        False,
        True,
    ]


def test_logprobs_are_a_chats(client, respond):
    chat = client.chat.completions.create(**HI, max_tokens=4, logprobs=True, top_logprobs=2)
    response = respond(max_output_tokens=4, top_logprobs=2)
    pairs = zip(
        response.output[0].content[0].logprobs, chat.choices[0].logprobs.content, strict=True
    )
    for ours, theirs in pairs:
        assert (ours.bytes, ours.logprob) == (theirs.bytes, pytest.approx(theirs.logprob, abs=1e-4))
        assert [top.token for top in ours.top_logprobs] == [
            top.token for top in theirs.top_logprobs
        ]


def test_a_thought_is_an_item_and_its_logprobs_are_not_the_messages(respond, model):
    model.says = "<think>Hm.</think>Yes"
    response = respond(include=["message.output_text.logprobs"], reasoning={"summary": "auto"})
    thought, message = response.output
    assert (thought.content[0].text, response.output_text) == ("Hm.", "Yes")
    assert response.status == thought.status == message.status == "completed"
    assert "".join(each.token for each in message.content[0].logprobs) == "Yes^"
    assert response.usage.output_tokens_details.reasoning_tokens == len("<think>Hm.</think>")


def test_a_thought_that_is_cut_short_can_be_followed(respond, model):
    model.says = "<think>Hm, hm.</think>Yes"
    first = respond(max_output_tokens=9)
    assert [(item.type, item.status) for item in first.output] == [("reasoning", "incomplete")]
    respond(input="So?", previous_response_id=first.id)
    assert model.prompts[-1] == "u:Hi\na:(Hm)\nu:So?\na:"


def test_no_effort_turns_thinking_off(client, model):
    whole(client, reasoning={"effort": "none"}, max_output_tokens=1)
    assert model.prompts == [PROMPT + "<think>\n\n</think>\n\n"]


def test_the_events_come_in_openais_order(client, model):
    model.says = "<think>Hm.</think>Yes" + CALL
    kinds = [event.type.removeprefix("response.") for event in events_of(client, tools=TOOLS)]
    assert [kind for kind, _ in groupby(kinds)] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done"),
        "completed",
    ]


@pytest.mark.parametrize("how", ["previous_response_id", "items", "dumped", "references"])
def test_any_output_can_be_sent_back(client, model, how):
    model.says = "<think>Hm.</think>Ok" + CALL
    tools = [TOOLS[0] | {"strict": True}]
    with client.responses.stream(model="tiny", input="Hi", tools=tools) as stream:
        first = stream.get_final_response()
    assert calls_in(first) == [("f", {"n": 1})]

    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "2"}
    earlier = {
        "items": first.output,
        "dumped": [item.model_dump(by_alias=True, warnings=False) for item in first.output],
        "references": [{"id": item.id} for item in first.output],
    }
    fields = {"input": [result], "previous_response_id": first.id}
    if how in earlier:
        fields = {"input": [*HI["messages"], *earlier[how], result]}
    model.says = "Two"
    assert client.responses.create(model="tiny", **fields).output_text == "Two"
    assert model.prompts[-1] == f"u:Hi\na:(Hm.)Ok{CALL}\nt:2\na:"


def test_messages_keep_their_roles_and_parts(client, model):
    parts = [{"type": "input_text", "text": text} for text in "AB"]
    items = [
        {"role": "developer", "content": "Be"},
        {"type": "message", "role": "user", "content": parts},
        {"role": "assistant", "content": "C"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"role": "user", "content": "D"},
    ]
    whole(client, input=items, max_output_tokens=1)
    assert model.prompts[-1][1:] == ":Be\nu:A\nB\na:C\na:No\nu:D\na:"


def test_instructions_are_not_inherited(client, model):
    model.says = "Yo"
    first = whole(client, instructions="One")
    second = whole(client, input="B", previous_response_id=first.id)
    whole(client, input="C", previous_response_id=second.id, instructions="Two")
    assert model.prompts == [
        "s:One\nu:Hi\na:",
        "u:Hi\na:Yo\nu:B\na:",
        "s:Two\nu:Hi\na:Yo\nu:B\na:Yo\nu:C\na:",
    ]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "g"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "g"}]},
    ],
    ids=["named", "allowed"],
)
def test_a_tool_can_be_forced(respond, choice):
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    response = respond(**fields, reasoning={"effort": "none"})
    assert calls_in(response) == [("g", {"n": 1})]
    assert len(response.output) == 1
    assert response.tool_choice.to_dict() == choice


@pytest.mark.parametrize(
    ("fields", "count"),
    [({}, 2), ({"parallel_tool_calls": False}, 1), ({"tool_choice": "none"}, 0)],
)
def test_how_many_calls_are_made(client, model, fields, count):
    model.says = CALL * 2
    tools = [{"type": "function", "name": "f"}]
    response = whole(client, **{"tools": tools, "max_output_tokens": 130} | fields)
    assert calls_in(response) == [("f", {"n": 1})] * count


def test_parse_gives_an_instance(client):
    class Trip(BaseModel):
        to: Literal["Rome", "Oslo"]

    fields = {"model": "tiny", "input": "Hi", "temperature": 0, "reasoning": {"effort": "none"}}
    parsed = client.responses.parse(**fields, text_format=Trip).output_parsed
    assert isinstance(parsed, Trip)
    with client.responses.stream(**fields, text_format=Trip) as stream:
        assert stream.get_final_response().output_parsed == parsed


def test_truncation_drops_whole_turns_from_the_start(client, model):
    def turn(letter):
        return [{"role": role, "content": letter * 40} for role in ("user", "assistant")]

    items = [*(message for letter in "ABCDEFGH" for message in turn(letter)), *HI["messages"]]
    fields = {"input": items, "instructions": "Be", "max_output_tokens": 40}
    with pytest.raises(openai.BadRequestError, match="too long"):
        whole(client, **fields)
    model.says = "Yo"
    assert whole(client, **fields, truncation="auto").status == "completed"
    context = client.models.retrieve("tiny").max_model_len
    count = (context - 40 - len("s:Be\n" + PROMPT)) // 86
    kept = "".join(f"u:{each * 40}\na:{each * 40}\n" for each in "ABCDEFGH"[8 - count :])
    assert model.prompts[-1] == f"s:Be\n{kept}{PROMPT}"
    unlimited = whole(client, input=items, truncation="auto")
    assert context // 2 - 86 < unlimited.usage.input_tokens <= context // 2
    with pytest.raises(openai.BadRequestError, match="too long"):
        whole(client, input="A" * context, truncation="auto")


def test_a_response_is_stored_until_it_is_deleted(client, respond, model):
    model.says = "Yo"
    first = respond()
    assert client.responses.retrieve(first.id).to_dict() == first.to_dict()
    second = respond(input="B", previous_response_id=first.id)
    client.responses.delete(first.id)
    for gone in (first, respond(store=False)):
        for attempt in (
            partial(client.responses.retrieve, gone.id),
            partial(client.responses.delete, gone.id),
            partial(client.responses.input_items.list, gone.id),
            partial(respond, previous_response_id=gone.id),
            partial(respond, input=[{"type": "item_reference", "id": gone.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                attempt()
    respond(input="C", previous_response_id=second.id)
    assert model.prompts[-1] == "u:Hi\na:Yo\nu:B\na:Yo\nu:C\na:"


def test_input_items_are_listed_in_pages(client, model):
    model.says = "<think>Hm.</think>" + CALL
    first = whole(client, tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "2"}
    model.says = "Two"
    second = whole(client, input=[result], previous_response_id=first.id)
    page = client.get(f"/responses/{second.id}/input_items", cast_to=object)
    newest_first = ResponseItemList.model_validate(page, strict=True).data
    kinds = ["message", "reasoning", "function_call", "function_call_output"]
    assert [item.type for item in reversed(newest_first)] == kinds
    paged = client.responses.input_items.list(second.id, limit=3, order="asc")
    assert (len(paged.data), [item.type for item in paged]) == (3, kinds)
    for query in ({"limit": 0}, {"after": "msg_0"}):
        with pytest.raises(openai.BadRequestError, match=next(iter(query))):
            client.responses.input_items.list(second.id, **query)
    with pytest.raises(openai.BadRequestError, match="stream"):
        client.responses.retrieve(second.id, stream=True)


def test_what_is_named_by_id_is_limited_in_size(client, monkeypatch):
    first = whole(client, max_output_tokens=1)
    monkeypatch.setattr(create, "MAX_MESSAGE_BYTES", 300)
    for fields in ({"input": [{"id": first.output[0].id}] * 2}, {"previous_response_id": first.id}):
        with pytest.raises(openai.BadRequestError, match="of stored items"):
            whole(client, **fields)


def test_a_failure_in_mid_stream_is_the_last_event(shared, client, monkeypatch):
    engine, server, _ = shared
    engine.hold()
    engine.allowed = 6
    events = events_of(client, max_output_tokens=100, ignore_eos=True)
    next(event for event in events if event.type == "response.output_text.delta")
    running = server._server
    server._loop.call_soon_threadsafe(running._calls.llm.fail_all, lambda: EngineDeadError("gone"))
    *_, last = events
    assert (last.type, last.response.error.message) == ("response.failed", "gone")
    assert [item.status for item in last.response.output] == ["incomplete"]
    assert client.responses.retrieve(last.response.id).status == "failed"


def test_a_client_that_leaves_frees_its_call_and_nothing_is_stored(shared, client):
    engine, server, _ = shared
    engine.hold()
    events = events_of(client)
    response = next(events).response
    events.close()
    until(lambda: not server.open_calls())
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


REFUSED = {
    "background": {"background": True},
    "conversation": {"conversation": "conv_1"},
    "prompt": {"prompt": {"id": "pmpt_1"}},
    "temperatur": {"temperatur": 1},
    "n": {"n": 2},
    "max_tokens": {"max_tokens": 1},
    "response_format": {"response_format": {"type": "json_object"}},
    "max_output_tokens": {"max_output_tokens": 0},
    "include.0": {"include": ["everything"]},
    "metadata.a": {"metadata": {"a": 1}},
    "input": {"input": []},
    "input.0": {"input": [{"type": "web_search_call", "id": "ws_1"}]},
    "input.0.role": {"input": [{"role": "robot", "content": "Hi"}]},
    "input.0.content.0": {"input": user({"type": "input_image", "file_id": "file_1"})},
    "input.0.content.0.tone": {"input": user({"type": "input_text", "text": "", "tone": 1})},
    "input.0.call_id": {"input": [{"type": "function_call_output", "output": "2"}]},
    "input.0.encrypted_content": {"input": [{"type": "reasoning", "encrypted_content": "x"}]},
    "tools.0": {"tools": [{"type": "web_search", "search_context_size": "low"}]},
    "tools.0.defer_loading": {"tools": [TOOLS[0] | {"defer_loading": True}]},
    "tool_choice": {"tools": TOOLS, "tool_choice": {"type": "file_search"}},
    "text.verbosity": {"text": {"verbosity": "low"}},
    "text.format.schema": {"text": {"format": {"type": "json_schema", "name": "a"}}},
    "text.format": {"text": {"format": {"type": "json_object"}}, "regex": "a"},
    "reasoning.summary": {"reasoning": {"summary": "detailed"}},
    "reasoning.effort": {"reasoning": {"effort": "extreme"}},
}


@pytest.mark.parametrize("field", REFUSED)
def test_what_cannot_be_applied_is_refused_by_name(respond, field):
    with pytest.raises(openai.BadRequestError) as caught:
        respond(**REFUSED[field])
    assert caught.value.param == field
    assert caught.value.body["message"].startswith(f"{field}: ")


def with_parameters(parameters):
    return [{"type": "function", "name": "f", "parameters": parameters}]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("input", "\ud800"),
        ("metadata", {"\ud800": "a"}),
        ("tools", with_parameters({"minimum": float("nan")})),
        ("tools", with_parameters(json.loads('{"a":' * 400 + "1" + "}" * 400))),
    ],
    ids=["text", "key", "number", "depth"],
)
def test_what_could_not_be_sent_back_is_refused_before_generating(shared, model, field, value):
    data = json.dumps(body_of({field: value, "tool_choice": "none"})).encode()
    request = head("POST", "/v1/responses", content_length=len(data)) + data
    status, message = error_of(exchange(shared[1].http_url, request))
    assert (status, message.partition(":")[0], model.prompts) == (400, field, [])
