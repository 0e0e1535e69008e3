"""Converting vLLM's `GenerateRequest` to a prompt and its settings, and outputs to responses."""

from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as vllm

from eaglejax.engine.async_llm import AsyncLLM
from eaglejax.engine.call import Sample
from eaglejax.engine.outputs import CompletionOutput, Logprob
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt, read_prompt
from eaglejax.errors import EaglejaxError
from eaglejax.grammar.params import StructuredOutputsParams
from eaglejax.serve.options import read_collections
from eaglejax.serve.rpc import refuse_other_fields, refuse_unknown_fields

REQUEST_FIELDS = {
    *("request_id", "tokenized", "text", "sampling_params", "stream", "data_parallel_rank")
}
# Passed to `SamplingParams` by name. A field with no presence is listed only when it is not 0, so a
# top_p, repetition_penalty or n of 0 leaves the default in place, as it does in vLLM.
SCALARS = {
    *("n", "temperature", "top_k", "top_p", "min_p", "seed", "max_tokens", "min_tokens"),
    *("ignore_eos", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logprobs", "prompt_logprobs", "truncate_prompt_tokens", "include_stop_str_in_output"),
}
# The protocol's names, mapped to those of `StructuredOutputsParams`, which has no structural tag.
CONSTRAINTS = {
    "json_schema": "json",
    **{name: name for name in ("json_object", "regex", "choice", "grammar")},
}
SAMPLING_FIELDS = {
    *SCALARS,
    *CONSTRAINTS,
    *("stop", "stop_token_ids", "logit_bias", "skip_special_tokens"),
    "spaces_between_special_tokens",  # affects only the text, which is left to the client
}


def read_params(message: Any) -> SamplingParams:
    """Convert a request's sampling settings, and refuse any field that would be ignored."""
    sampling = message.sampling_params
    refuse_unknown_fields(message)
    refuse_other_fields(message, REQUEST_FIELDS)
    refuse_other_fields(sampling, SAMPLING_FIELDS)
    if message.data_parallel_rank:
        raise EaglejaxError("data_parallel_rank must be 0: a server is one replica")
    given = {field.name: value for field, value in sampling.ListFields() if field.name in SCALARS}
    given |= read_collections(sampling)
    given["skip_special_tokens"] = sampling.skip_special_tokens  # false unless sent, as in vLLM
    return SamplingParams(**given, structured_outputs=_constraint(sampling))


def _constraint(sampling: Any) -> StructuredOutputsParams | None:
    name = sampling.WhichOneof("constraint")
    if name is None or (value := getattr(sampling, name)) is False:
        return None
    return StructuredOutputsParams(**{CONSTRAINTS[name]: getattr(value, "choices", value)})


def read_token_ids(llm: AsyncLLM, message: Any, params: SamplingParams) -> Prompt:
    """Return a request's prompt as token ids, which is slow for a long text."""
    if not message.HasField("text"):
        return Prompt(message.tokenized.input_ids)
    return Prompt(read_prompt(llm.loaded, message.text, llm.context_for(params)).token_ids)


def chunk(sample: Sample, delta: CompletionOutput, prompt_logprobs: Any) -> Any:
    """Build a streamed response. It holds only what is new, and the client accumulates it."""
    fields = _shared_fields(sample, delta, prompt_logprobs)
    return vllm.GenerateResponse(chunk={"token_ids": delta.token_ids, **fields})


def complete(sample: Sample, prompt_logprobs: Any) -> Any:
    """Build the final response, which holds the whole answer even if that was streamed."""
    output = sample.output
    return vllm.GenerateResponse(
        complete=vllm.GenerateComplete(
            output_ids=output.token_ids,
            finish_reason=output.finish_reason,
            matched_stop_str=output.stop_reason if isinstance(output.stop_reason, str) else None,
            matched_token_id=output.stop_reason if isinstance(output.stop_reason, int) else None,
            spec_accepted_tokens=sum(output.accepted),
            spec_draft_tokens=sample.drafted,
            **_shared_fields(sample, output, prompt_logprobs),
        )
    )


def input_logprobs(sample: Sample) -> Any:
    """Return the prompt logprobs, or None if they were not asked for or an abort cut them short."""
    request = sample.request
    if request.prompt_logprobs is None or request.scores_prompt:
        return None
    prompt = request.token_ids[: request.prompt_length]
    pairs = zip(prompt, request.prompt_logprobs, strict=True)
    return vllm.InputLogProbs(
        token_ids=prompt,
        token_logprobs=[{"value": entry[token].logprob} if entry else {} for token, entry in pairs],
        top_logprobs=_top_logprobs(request.prompt_logprobs, request.params.prompt_logprobs),
    )


def _shared_fields(sample: Sample, output: CompletionOutput, prompt_logprobs: Any) -> dict:
    request = sample.request
    fields = {
        "index": output.index,
        "prompt_tokens": request.prompt_length,
        "cached_tokens": request.cached_tokens,
        "completion_tokens": len(output.token_ids),
        "input_logprobs": prompt_logprobs,
    }
    if output.logprobs:
        pairs = zip(output.token_ids, output.logprobs, strict=True)
        fields["output_logprobs"] = vllm.OutputLogProbs(
            token_ids=output.token_ids,
            token_logprobs=[entry[token].logprob for token, entry in pairs],
            top_logprobs=_top_logprobs(output.logprobs, request.params.logprobs),
        )
    return fields


def _top_logprobs(entries: Any, count: int | None) -> list[Any]:
    def top(entry: dict[int, Logprob]) -> Any:
        tokens = sorted(entry, key=lambda token: entry[token].rank)[:count]
        return vllm.TopLogProbs(token_ids=tokens, values=[entry[t].logprob for t in tokens])

    return [top(entry or {}) for entry in entries] if count else []
