"""vLLM's service, as the server's own gateway sees it."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as vllm

from eaglejax.serve.calls import Calls
from eaglejax.serve.vllm_service import VllmService
from eaglejax.tokenizer.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"
RAW_PROMPT_IDS = ("cmpl-", "gnt-")  # of smg's routes that have no template and no parser

# How smg's schema for `tool_choice="required"` begins. Its parser would stream any space before the
# closing bracket as `content`, so these calls get fixed separators.
CALLS_SCHEMA = (
    '{"type":"array","minItems":1,"items":{"type":"object","anyOf":[{"properties":{"name"'
)
ONE_LINE = {
    "whitespace_pattern": None,
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


@dataclass(frozen=True)
class ThoughtSkip:
    """How a thinking model goes straight to its answer.

    A grammar holds from the first token, so it leaves no room for a thought. But smg takes all that
    comes before `</think>` for one, and would return JSON or a tool call as `reasoning_content`.
    """

    tokenizer: Tokenizer
    cue: str  # how a prompt ends when a thought is to follow
    prompt_ids: list[int]  # an empty thought, or the rest of one, for the model to read
    answer_ids: list[int]  # its end, for smg to read

    def applies_to(self, message: Any) -> bool:
        constrained = message.sampling_params.WhichOneof("constraint") is not None
        if not constrained or message.request_id.startswith(RAW_PROMPT_IDS):
            return False
        end = message.tokenized.input_ids[-len(self.cue.encode()) :]  # a token is a byte or more
        return self.tokenizer.decode(end, skip_special_tokens=False).endswith(self.cue)


def thought_skip(tokenizer: Tokenizer) -> ThoughtSkip | None:
    """None if the template never asks for a thought."""
    if END_THINK not in str(tokenizer.backend.chat_template):
        return None
    cue, thoughtless = (_answer_cue(tokenizer, thinking) for thinking in (True, False))
    if thoughtless.startswith(cue) and END_THINK in thoughtless.removeprefix(cue):
        rest = thoughtless.removeprefix(cue)
    elif cue.rstrip().endswith(THINK):
        rest = f"\n{END_THINK}\n\n"
    else:
        return None
    ids = (tokenizer.encode(text, add_special_tokens=False) for text in (rest, END_THINK))
    return ThoughtSkip(tokenizer, cue, *ids)


def _answer_cue(tokenizer: Tokenizer, thinking: bool) -> str:
    turn = [{"role": "user", "content": "Hi"}]
    without, whole = (
        tokenizer.render_chat(turn, add_generation_prompt=cued, enable_thinking=thinking)
        for cued in (False, True)
    )
    return whole.removeprefix(without)


class GatewayService:
    """It has no `GetLoads`, since smg would show the answer to those who have no key."""

    def __init__(self, calls: Calls, model_id: str, skip: ThoughtSkip | None) -> None:
        self.reached = False  # whether a call has ever come this far
        self._service, self._model_id, self._skip = VllmService(calls), model_id, skip
        self.Abort, self.GetServerInfo = self._service.Abort, self._service.GetServerInfo

    async def HealthCheck(self, message: Any) -> Any:
        """The server is not ready until smg is, which waits for a healthy worker."""
        return vllm.HealthCheckResponse(healthy=True)

    async def GetModelInfo(self, message: Any) -> Any:
        info = await self._service.GetModelInfo(message)
        info.model_path = info.served_model_name = self._model_id
        return info

    async def Generate(self, message: Any) -> AsyncIterator[Any]:
        self.reached = True
        if (schema := message.sampling_params.json_schema).startswith(CALLS_SCHEMA):
            message.sampling_params.json_schema = (
                f'{{"x-guidance":{json.dumps(ONE_LINE)},{schema[1:]}'
            )
        lead: list[int] = []
        if self._skip is not None and self._skip.applies_to(message):
            message.tokenized.input_ids.extend(self._skip.prompt_ids)
            lead = self._skip.answer_ids
        begun: set[int] = set()
        responses: Any = self._service.Generate(message)
        async with aclosing(responses):
            async for response in responses:
                if response.HasField("complete"):
                    _prepend(lead, response.complete.output_ids, response.complete.output_logprobs)
                elif response.chunk.index not in begun:
                    begun.add(response.chunk.index)
                    _prepend(lead, response.chunk.token_ids, response.chunk.output_logprobs)
                yield response


def _prepend(certain: list[int], token_ids: Any, logprobs: Any) -> None:
    """smg counts tokens to tell which log-probabilities are the thought's, so these need some."""
    for token in reversed(certain):
        token_ids.insert(0, token)
        if logprobs.token_ids:
            logprobs.token_ids.insert(0, token)
            logprobs.token_logprobs.insert(0, 0.0)
        if logprobs.top_logprobs:
            logprobs.top_logprobs.insert(0, vllm.TopLogProbs(token_ids=[token], values=[0.0]))
