"""`/v1/chat/completions`. `/v1/responses` runs its conversations through `open_chat` too."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

from starlette.responses import Response

from eaglejax.engine.call import Call
from eaglejax.engine.outputs import CompletionOutput
from eaglejax.engine.params import MAX_LOGPROBS, SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.errors import check_integer
from eaglejax.replies import ReplyDelta, ReplyPlan, ToolCall, ToolUse
from eaglejax.serve.calls import LONG_MESSAGE_BYTES, Calls
from eaglejax.serve.http.conversation import ConversationFields
from eaglejax.serve.http.errors import refusal
from eaglejax.serve.http.fields import Fields, List
from eaglejax.serve.http.logprobs import chat_logprobs, prompt_logprobs
from eaglejax.serve.http.sampling import GenerationRequest
from eaglejax.serve.http.streaming import Events, EventStream, JsonReply
from eaglejax.serve.http.usage import Usage, reply_header
from eaglejax.serve.options import check_limits
from eaglejax.tokenizer.tokenizer import Tokenizer


class FunctionName(Fields):
    IGNORED = frozenset({"description", "parameters", "strict"})  # `tools` defines it

    name: str


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: List[NamedTool]


class AllowedToolsChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(GenerationRequest, ConversationFields):
    IGNORED = GenerationRequest.IGNORED | {
        *("metadata", "prediction", "safety_identifier", "service_tier", "store"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }
    NEUTRAL: ClassVar[Mapping[str, Any]] = {
        **GenerationRequest.NEUTRAL,
        "add_special_tokens": False,
        "echo": False,
        "modalities": ["text"],
        "verbosity": "medium",
    }

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True

    def chat_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """Return the sampling parameters, before tools and thoughts adjust the constraint."""
        check_integer("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "it needs logprobs to be true")
        own = {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens is not None:  # it wins over the older name, as in vLLM
            check_integer("max_completion_tokens", self.max_completion_tokens, 1)
            own["max_tokens"] = self.max_completion_tokens
        return self.sampling_params(defaults, **own)

    def tool_use(self) -> ToolUse:
        choice, use = self.tool_choice, partial(ToolUse, self.tool_dicts())
        if isinstance(choice, NamedTool):
            return use("named", [choice.function.name], self.parallel_tool_calls)
        if isinstance(choice, AllowedToolsChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return use(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return use(choice, None, self.parallel_tool_calls)


class ChatDelta(NamedTuple):
    """What is new in one choice."""

    output: CompletionOutput  # as the engine gave it
    reply: ReplyDelta  # as thought, content and tool calls
    logprobs: list[dict[str, Any]] | None


class Chat:
    """An open chat, which parses each sample's tokens into a reply."""

    def __init__(
        self, call: Call, params: SamplingParams, plan: ReplyPlan, tokenizer: Tokenizer
    ) -> None:
        self.call, self.params, self.usage = call, params, Usage()
        self._tokenizer = tokenizer
        skips = params.skip_special_tokens
        self._parsers = [plan.parser(skip_special_tokens=skips) for _ in call.samples]

    async def deltas(self) -> AsyncIterator[ChatDelta]:
        """Yield what is new in each choice, until all have ended. `usage` keeps up."""
        usage, top = self.usage, self.params.logprobs
        async for output in self.call.deltas():
            if not usage.prompt_tokens:
                usage.add_prompt(self.call)
            parser = self._parsers[output.index]
            usage.reasoning_tokens -= parser.reasoning_tokens
            ending = output.finish_reason, output.stop_reason
            reply = parser.feed(output.text, output.token_ids, *ending)
            usage.reasoning_tokens += parser.reasoning_tokens
            usage.completion_tokens += len(output.token_ids)
            logprobs = None if top is None else chat_logprobs(self._tokenizer, output, top)
            yield ChatDelta(output, reply, logprobs)


@asynccontextmanager
async def open_chat(calls: Calls, request: ChatRequest, size: int) -> AsyncIterator[Chat]:
    """Start the answer to a request of `size` bytes. Leaving the block aborts it."""
    llm = calls.llm
    tokenizer = llm.loaded.text_tokenizer()
    params = request.chat_params(llm.loaded.sampling_defaults)
    check_limits("", params, calls.max_samples)

    def read() -> tuple[Prompt, ReplyPlan]:
        prompt = request.prompt_of(llm.loaded, llm.context_for(params))
        # The grammar depends on the prompt, which may have opened a thought.
        plan = calls.reply_format.plan(
            prompt.token_ids,
            request.tool_use(),
            params.structured_outputs,
            request.template_options(tokenizer),
            separate_reasoning=request.separate_reasoning,
        )
        return Prompt(prompt.token_ids, cache_salt=request.cache_salt), plan

    with calls.admit(params.n, size):
        prompt, plan = await calls.run_tokenizer(read, size)
        planned = replace(params, structured_outputs=plan.structured_outputs)
        async with calls.open(lambda: prompt, planned, is_long=size > LONG_MESSAGE_BYTES) as call:
            yield Chat(call, params, plan, tokenizer)


def chat_completion(calls: Calls, request: ChatRequest, size: int) -> Response:
    if request.stream:
        return EventStream(partial(_stream, calls, request, size))
    return JsonReply(partial(_whole, calls, request, size))


async def _whole(calls: Calls, request: ChatRequest, size: int) -> dict[str, Any]:
    reply = reply_header("chatcmpl", "chat.completion", calls.options.model_name)
    async with open_chat(calls, request, size) as chat:
        by_choice: list[list[ChatDelta]] = [[] for _ in range(request.n)]
        async for delta in chat.deltas():
            by_choice[delta.output.index].append(delta)
        first = chat.call.samples[0].request
    reply["choices"] = [_choice(deltas, request) for deltas in by_choice]
    if first.prompt_logprobs is not None:
        reply["prompt_logprobs"] = prompt_logprobs(first.prompt_logprobs)
    if request.return_token_ids:
        reply["prompt_token_ids"] = first.token_ids[: first.prompt_length]
    return reply | {"usage": chat.usage.as_dict()}


def _choice(deltas: list[ChatDelta], request: ChatRequest) -> dict[str, Any]:
    """Join one choice's deltas, so that a whole reply is just what a stream would hold."""
    replies, last = [delta.reply for delta in deltas], deltas[-1]
    content = "".join(reply.content for reply in replies)
    thought = "".join(reply.reasoning for reply in replies)
    tool_calls = [_tool_call(call) for reply in replies for call in reply.tool_calls]
    message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
    if thought:
        message |= _reasoning(thought)
    if tool_calls:
        message |= {"content": content or None, "tool_calls": tool_calls}
    logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
    choice = {
        "index": last.output.index,
        "message": message,
        "logprobs": {"content": logprobs, "refusal": None} if request.logprobs else None,
        "finish_reason": last.reply.finish_reason,
        "stop_reason": last.output.stop_reason,
    }
    if request.return_token_ids:
        choice["token_ids"] = [token for delta in deltas for token in delta.output.token_ids]
    return choice


async def _stream(calls: Calls, request: ChatRequest, size: int, events: Events) -> None:
    header = reply_header("chatcmpl", "chat.completion.chunk", calls.options.model_name)
    begun: set[int] = set()
    async with open_chat(calls, request, size) as chat:

        async def send(choice: dict[str, Any], token_ids: list[int], usage: Usage) -> None:
            chunk = {**header, "choices": [choice]}
            if request.return_token_ids:
                choice["token_ids"] = token_ids
                if not events.started:
                    first = chat.call.samples[0].request
                    chunk["prompt_token_ids"] = first.token_ids[: first.prompt_length]
            if request.stream_options.continuous_usage_stats:
                chunk["usage"] = usage.as_dict()
            await events.send(chunk)

        async for output, reply, logprobs in chat.deltas():
            # The role has a chunk of its own, or the `openai` client counts its logprobs twice.
            if output.index not in begun:
                begun.add(output.index)
                role = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
                await send({"index": output.index, **role}, [], chat.usage.before(output))
            delta: dict[str, Any] = {}
            if reply.reasoning:
                delta |= _reasoning(reply.reasoning)
            if reply.content:
                delta["content"] = reply.content
            if reply.tool_calls:  # they all come at once
                numbered = enumerate(reply.tool_calls)
                delta["tool_calls"] = [{"index": i, **_tool_call(call)} for i, call in numbered]
            if not (delta or logprobs or reply.finish_reason or request.return_token_ids):
                continue
            choice = {"index": output.index, "delta": delta, "finish_reason": reply.finish_reason}
            if logprobs is not None:
                choice["logprobs"] = {"content": logprobs, "refusal": None}
            if reply.finish_reason:
                choice["stop_reason"] = output.stop_reason
            await send(choice, output.token_ids, chat.usage)
    if request.stream_options.include_usage:
        await events.send({**header, "choices": [], "usage": chat.usage.as_dict()})


def _reasoning(text: str) -> dict[str, str]:
    return {"reasoning_content": text, "reasoning": text}  # clients read one or the other


def _tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
