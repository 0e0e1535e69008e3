"""The `eaglejax.v1.Generator` service, which takes text or a conversation and streams text."""

from collections.abc import AsyncIterator
from typing import Any

from eaglejax.engine.async_llm import AsyncLLM
from eaglejax.engine.call import Sample
from eaglejax.engine.outputs import CompletionOutput
from eaglejax.engine.params import MAX_BAD_WORD_TOKENS, SamplingParams
from eaglejax.engine.prompts import Prompt, read_chat, read_prompt
from eaglejax.errors import EaglejaxError
from eaglejax.grammar.params import StructuredOutputsParams
from eaglejax.serve import v1
from eaglejax.serve.calls import Calls
from eaglejax.serve.options import MAX_CHAT_MESSAGES, read_collections
from eaglejax.serve.rpc import refuse_unknown_fields
from eaglejax.utils.keys import parse_json


class TextService:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    async def Generate(self, message: Any) -> AsyncIterator[Any]:
        llm = self._calls.llm
        refuse_unknown_fields(message)
        has_params = message.HasField("sampling_params")
        params = _params(llm, message.sampling_params) if has_params else llm.loaded.default_params

        def read() -> Prompt:
            salt = message.cache_salt if message.HasField("cache_salt") else None
            return Prompt(_prompt(llm, message, params).token_ids, cache_salt=salt)

        async with self._calls.run(read, params, message.ByteSize()) as call:
            async for delta in call.deltas():
                yield _response(call.samples[delta.index], delta)

    async def Describe(self, message: Any) -> Any:
        llm = self._calls.llm
        tokenizer = llm.loaded.tokenizer
        return v1.DescribeResponse(
            model=self._calls.options.model_name,
            vocab_size=llm.loaded.target.config.vocab_size,
            max_model_len=llm.capacity.longest,
            has_tokenizer=tokenizer is not None,
            has_chat_template=tokenizer is not None and tokenizer.has_chat_template,
        )


def _params(llm: AsyncLLM, message: Any) -> SamplingParams:
    fields = _set_fields(message) | read_collections(message)
    vocab_size = llm.loaded.target.config.vocab_size
    for name, limit in {"bad_words": MAX_BAD_WORD_TOKENS, "allowed_token_ids": vocab_size}.items():
        if len(fields.get(name, ())) > limit:  # before a huge list is copied
            raise EaglejaxError(f"{name} may have at most {limit} entries")
        fields[name] = list(fields.get(name, ())) or None
    if (constraint := fields.get("structured_outputs")) is not None:
        fields["structured_outputs"] = StructuredOutputsParams(**_set_fields(constraint))
    return SamplingParams(**fields)


def _prompt(llm: AsyncLLM, message: Any, params: SamplingParams) -> Prompt:
    loaded, context = llm.loaded, llm.context_for(params)
    if sum(map(bool, (message.prompt, message.messages, message.prompt_token_ids))) != 1:
        raise EaglejaxError("give exactly one of prompt, messages and prompt_token_ids")
    fields = _set_fields(message)
    names = ["enable_thinking", "tools"]
    switches = {name: fields[name] for name in names if name in fields}
    if switches and not message.messages:
        raise EaglejaxError(f"{min(switches)} is for the chat template, so it needs messages")
    if message.prompt:
        return read_prompt(loaded, message.prompt, context)
    if message.prompt_token_ids:
        return Prompt(message.prompt_token_ids)
    if len(message.messages) > MAX_CHAT_MESSAGES:
        raise EaglejaxError(f"a conversation may have at most {MAX_CHAT_MESSAGES} messages")
    turns = [{"role": "", "content": ""} | _set_fields(turn) for turn in message.messages]
    return read_chat(loaded, turns, switches, context)


def _set_fields(message: Any) -> dict[str, Any]:
    """Return the fields that are set, with each `x_json` parsed as `x`."""
    fields = {field.name: value for field, value in message.ListFields()}
    for name in [name for name in fields if name.endswith("_json")]:
        if name.removesuffix("_json") in fields:
            raise EaglejaxError(f"give {name.removesuffix('_json')} or {name}, not both")
        try:
            fields[name.removesuffix("_json")] = parse_json(fields.pop(name))
        except (ValueError, RecursionError) as error:
            raise EaglejaxError(f"{name} is not valid JSON: {error}") from None
    return fields


def _response(sample: Sample, delta: CompletionOutput) -> Any:
    response = v1.GenerateResponse(
        index=delta.index, text=delta.text, token_ids=delta.token_ids, accepted=delta.accepted
    )
    if delta.finish_reason:
        response.finish_reason = delta.finish_reason
        response.prompt_tokens = sample.request.prompt_length
        response.cached_tokens = sample.request.cached_tokens or 0
        if isinstance(delta.stop_reason, str):
            response.stop_string = delta.stop_reason
        elif delta.stop_reason is not None:
            response.stop_token_id = delta.stop_reason
    return response
