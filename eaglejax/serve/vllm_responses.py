"""A sample's output as vLLM's `GenerateResponse`."""

from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as vllm

from eaglejax.engine.outputs import CompletionOutput, Logprob
from eaglejax.engine.request import Request
from eaglejax.serve.call import Sample


def chunk(sample: Sample, delta: CompletionOutput, prompt_logprobs: Any) -> Any:
    """Only what is new: the client adds it up."""
    fields = _shared_fields(sample.request, delta, prompt_logprobs)
    return vllm.GenerateResponse(chunk={"token_ids": delta.token_ids, **fields})


def complete(sample: Sample, prompt_logprobs: Any) -> Any:
    """The whole answer, whether or not it was streamed."""
    output = sample.output
    return vllm.GenerateResponse(
        complete=vllm.GenerateComplete(
            output_ids=output.token_ids,
            finish_reason=output.finish_reason,
            matched_stop_str=output.stop_reason if isinstance(output.stop_reason, str) else None,
            matched_token_id=output.stop_reason if isinstance(output.stop_reason, int) else None,
            spec_accepted_tokens=sum(output.accepted),
            spec_draft_tokens=sample.drafted,
            **_shared_fields(sample.request, output, prompt_logprobs),
        )
    )


def input_logprobs(request: Request) -> Any:
    """None if they were not asked for, or the call was aborted before they were whole."""
    if request.prompt_logprobs is None or request.scores_prompt:
        return None
    prompt = request.token_ids[: request.prompt_length]
    rated = zip(prompt, request.prompt_logprobs, strict=True)
    return vllm.InputLogProbs(
        token_ids=prompt,
        token_logprobs=[{"value": entry[token].logprob} if entry else {} for token, entry in rated],
        top_logprobs=_likeliest(request.prompt_logprobs, request.params.prompt_logprobs),
    )


def _shared_fields(request: Request, output: CompletionOutput, prompt_logprobs: Any) -> dict:
    fields = {
        "index": output.index,
        "prompt_tokens": request.prompt_length,
        "cached_tokens": request.cached_tokens,
        "completion_tokens": len(output.token_ids),
        "input_logprobs": prompt_logprobs,
    }
    if output.logprobs:
        rated = zip(output.token_ids, output.logprobs, strict=True)
        fields["output_logprobs"] = vllm.OutputLogProbs(
            token_ids=output.token_ids,
            token_logprobs=[entry[token].logprob for token, entry in rated],
            top_logprobs=_likeliest(output.logprobs, request.params.logprobs),
        )
    return fields


def _likeliest(entries: Any, count: int | None) -> list[Any]:
    def top(entry: dict[int, Logprob]) -> Any:
        tokens = sorted(entry, key=lambda token: entry[token].rank)[:count]
        return vllm.TopLogProbs(token_ids=tokens, values=[entry[t].logprob for t in tokens])

    return [top(entry or {}) for entry in entries] if count else []
