"""What the engine returns. The names are vLLM's."""

from dataclasses import dataclass, field

FAILED = "error"  # no valid token could be sampled, or the grammar failed


@dataclass(frozen=True)
class Logprob:
    logprob: float  # from the raw logits, unless `logprobs_mode` says otherwise
    rank: int  # 1 for the likeliest token
    decoded_token: str | None


@dataclass
class CompletionOutput:
    """One sample. `LLM.stream` yields these too, each holding only what one round added."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)  # draft tokens accepted in each round
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None  # "stop", "length", or FAILED
    stop_reason: int | str | None = None  # the stop string or stop token id; None for EOS

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        pairs = zip(self.token_ids, self.logprobs, strict=True)
        return sum(entry[token].logprob for token, entry in pairs)


@dataclass
class RequestOutput:
    """A prompt and its `n` samples."""

    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int  # prompt tokens that the prefix cache spared the target
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    request_id: str = field(default="", compare=False)

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)


def extend(output: CompletionOutput, delta: CompletionOutput) -> None:
    """Append a later round's tokens, text and logprobs to `output`, but not its finish reason."""
    output.text += delta.text
    output.token_ids += delta.token_ids
    output.accepted += delta.accepted
    if output.logprobs is not None:
        output.logprobs += delta.logprobs or ()
