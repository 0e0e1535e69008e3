"""`POST /v1/responses`: gathers the conversation, answers it as a chat, and stores the answer."""

import json
from functools import partial
from typing import Any

from starlette.responses import Response

from eaglejax.serve.calls import Calls
from eaglejax.serve.http.chat import Chat, open_chat
from eaglejax.serve.http.errors import EXPECTED_ERRORS, error_body, refusal
from eaglejax.serve.http.responses.events import ResponseBuilder
from eaglejax.serve.http.responses.items import (
    Item,
    ItemReference,
    Message,
    chat_messages,
    with_new_id,
)
from eaglejax.serve.http.responses.request import ResponseRequest, own_field_names
from eaglejax.serve.http.responses.store import History, ResponseStore
from eaglejax.serve.http.streaming import Events, EventStream, JsonReply
from eaglejax.serve.http.usage import Usage
from eaglejax.serve.options import MAX_MESSAGE_BYTES


def create_response(
    calls: Calls, store: ResponseStore, request: ResponseRequest, size: int
) -> Response:
    respond = partial(_respond, calls, store, request, size)
    return EventStream(respond, ending=b"") if request.stream else JsonReply(respond)


async def _respond(
    calls: Calls,
    store: ResponseStore,
    request: ResponseRequest,
    size: int,
    events: Events | None = None,
) -> dict[str, Any]:
    """Return the response, having sent its events if there is a stream."""
    history = _history(store, request)
    as_chat = request.as_chat(chat_messages(json.loads(item) for _, item in history.items()))
    with own_field_names():
        async with open_chat(calls, as_chat, max(size, history.total_bytes)) as chat:
            settings = request.settings(chat.params) | {"model": calls.options.model_name}
            builder = ResponseBuilder(settings)
            try:
                await _generate(chat, builder, events)
            except EXPECTED_ERRORS as error:
                if events is None:
                    raise
                builder.fail(error_body(error)["error"]["message"])
    # Before the last event, since a client may follow it with the next request at once.
    builder.response["store"] = request.store and store.add(builder.response, history)
    await _send(builder, events)
    return builder.response


async def _generate(chat: Chat, builder: ResponseBuilder, events: Events | None) -> None:
    await _send(builder, events)
    usage = chat.usage
    async for _, reply, logprobs in chat.deltas():
        builder.add(reply, logprobs or [], usage.completion_tokens - usage.reasoning_tokens)
        if not reply.finish_reason:
            await _send(builder, events)
    builder.finish(reply.finish_reason, _usage(usage))


async def _send(builder: ResponseBuilder, events: Events | None) -> None:
    for event in builder.take_events():
        if events is not None:
            await events.send(event, event["type"])


def _history(store: ResponseStore, request: ResponseRequest) -> History:
    """Join the previous response's conversation and the input, with references looked up."""
    earlier = None
    if request.previous_response_id is not None:
        earlier = store.get(request.previous_response_id, "previous_response_id").history
    given = request.input
    if isinstance(given, str):
        given = [Message(role="user", content=given)]
    items: list[Item] = []
    # What a request names by id counts towards the limit on its size.
    named_bytes = earlier.total_bytes if earlier else 0
    _check_size(named_bytes, "previous_response_id")
    for index, each in enumerate(given):
        if isinstance(each, ItemReference):
            stored = store.item(each.id, f"input.{index}.id")
            _check_size(named_bytes := named_bytes + len(stored), "input")
            items.append(with_new_id(json.loads(stored)))
        else:
            items.append(each.item())
    return History(items, earlier)


def _check_size(size: int, field: str) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise refusal(field, f"it names over {MAX_MESSAGE_BYTES >> 20} MiB of stored items")


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        # OpenAI counts the writes that it bills for, and there are none.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
