"""A request: one sample of one prompt, from its arrival to its last token."""

import math
import random
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from eaglejax.decode.sample import outside_vocabulary, sampling_error
from eaglejax.decode.state import NO_TOKEN
from eaglejax.engine.bans import read_bans
from eaglejax.engine.outputs import FAILED, CompletionOutput, Logprob, extend
from eaglejax.engine.params import SamplingParams, checked_copy, stop_strings
from eaglejax.engine.scheduler_output import NewRequest, RequestBans, SampledToken
from eaglejax.errors import (
    UNSEEDED,
    AnswerError,
    EaglejaxError,
    GrammarError,
    check_token_ids,
    short_repr,
)
from eaglejax.grammar.client import GrammarClient
from eaglejax.grammar.messages import Grammar
from eaglejax.kvcache.allocator import salt_hash
from eaglejax.models.config import TargetConfig
from eaglejax.tokenizer.detokenizer import Detokenizer, StopStringFilter
from eaglejax.tokenizer.tokenizer import Tokenizer


def seed_source(seed: int | None = None) -> random.Random:
    """Return the generator from which unseeded requests get seeds, in order of arrival."""
    return random.SystemRandom() if seed in UNSEEDED else random.Random(int(seed or 0) % 2**64)


@dataclass(frozen=True)
class CheckedParams:
    """A copy of `SamplingParams` that suits the model. Many prompts can share one."""

    params: SamplingParams
    bans: RequestBans | None


@dataclass(frozen=True)
class RequestRules:
    """Checks prompts and sampling parameters against the model and the KV pool."""

    vocab_size: int
    eos_ids: tuple[int, ...]
    max_model_len: int
    pool_tokens: int
    tokenizer: Tokenizer | None
    seeds: random.Random = field(default_factory=seed_source)
    check_grammar: Callable[[Grammar], object] = lambda grammar: None  # raises for a bad one

    def samples(
        self,
        prompt: Sequence[int],
        given: SamplingParams | CheckedParams,
        cache_salt: str | None = None,
    ) -> list["Request"]:
        """Make the `n` requests for a prompt. A mistake raises before any can be queued."""
        checked = given if isinstance(given, CheckedParams) else self.checked_params(given)
        params = checked.params
        if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
            raise EaglejaxError(
                f"cache_salt must be a non-empty string, not {short_repr(cache_salt)}"
            )
        prompt = self.checked_prompt(prompt, params)
        grammar = params.structured_outputs.as_grammar() if params.structured_outputs else None
        if grammar:
            self.check_grammar(grammar)
        seed = self.seeds.getrandbits(64) if params.seed in UNSEEDED else int(params.seed or 0)
        family, salt = secrets.token_bytes(16), salt_hash(cache_salt)
        shared = family, self, salt, grammar, checked.bans
        return [Request(prompt, params, i, seed + i, *shared) for i in range(params.n)]

    def checked_params(self, params: SamplingParams) -> CheckedParams:
        if not isinstance(params, SamplingParams):
            raise EaglejaxError(f"expected SamplingParams, not {type(params).__name__}")
        params = checked_copy(params, self.vocab_size, self.eos_ids)
        if params.stop and self.tokenizer is None:
            raise EaglejaxError("stop strings need a tokenizer, and this model has none")
        return CheckedParams(params, read_bans(params, self.vocab_size, self.tokenizer))

    def checked_prompt(self, prompt: Sequence[int], params: SamplingParams) -> Sequence[int]:
        """Truncate a prompt if `params` says to, and check what is left."""
        if not prompt:
            raise EaglejaxError("the prompt is empty")
        limits = {"the model's context": self.max_model_len, "the whole KV pool": self.pool_tokens}
        if params.max_tokens is None and params.max_length is not None:
            limits["the max_length (which max_tokens overrules)"] = params.max_length
        if (kept := params.truncate_prompt_tokens) == -1:
            context = min(limits.values())
            if (kept := context - (params.max_tokens or 1)) < 1:
                raise EaglejaxError(
                    f"max_tokens leaves no room for a prompt in a context of {context}"
                )
        prompt = prompt[-kept:] if kept else prompt
        for name, limit in limits.items():
            if len(prompt) >= limit:
                raise EaglejaxError(
                    f"the prompt is too long: {len(prompt)} tokens leave no room for an answer "
                    f"in {name} of {limit}"
                )
        check_token_ids(prompt, self.vocab_size, "the prompt")
        return prompt


class Request:
    """One sample's tokens, text and logprobs so far. It decides when the sample has ended."""

    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        index: int,
        seed: int,
        family: bytes,
        rules: RequestRules,
        salt: bytes = b"",
        grammar: Grammar | None = None,
        bans: RequestBans | None = None,
    ) -> None:
        self.params, self.key = params, divmod(seed % 2**64, 2**32)
        self.family = family  # the same for all samples of one prompt
        self.salt = salt  # only requests with the same one share cached pages
        self.token_ids = [int(token) for token in prompt]
        self.prompt_length = len(prompt)
        self.nudge: tuple[int, float] | None = None  # a token, and what to add to its final score
        self.page_hashes: list[bytes] = []  # the scheduler fills these in
        self.max_length = min(rules.max_model_len, rules.pool_tokens)
        if params.max_tokens is not None:
            self.max_length = min(self.max_length, len(prompt) + params.max_tokens)
        elif params.max_length is not None:
            self.max_length = min(self.max_length, params.max_length)
        self.eos_ids = rules.eos_ids
        self.stop_ids = {
            *(params.stop_token_ids or ()),
            *(() if params.ignore_eos else self.eos_ids),
        }

        self.grammar, self._bans = grammar, bans
        self.grammar_client: GrammarClient | None = None  # while it is in the batch, or about to be
        self.grammar_failure: str | None = None
        self.invalid_id = NO_TOKEN  # the id that was not a token, if one ended the request

        self.output = self.blank_output(index)
        self.drafted: list[int] = []  # how many drafts each round checked
        self.on_round: Callable[[CompletionOutput], object] = lambda delta: None
        self.cached_tokens: int | None = None  # set on first admission
        self.admitted_at = 0.0  # likewise, by `time.monotonic`
        self.preemptions = 0
        wants_prompt = params.prompt_logprobs is not None and index == 0
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if wants_prompt:
            self.prompt_logprobs = [None]
        self._tokenizer, self._vocab_size = rules.tokenizer, rules.vocab_size
        self._text = StopStringFilter(stop_strings(params), params.include_stop_str_in_output)
        self._detokenizer = None
        if (tokenizer := rules.tokenizer) is not None:
            self._detokenizer = Detokenizer(tokenizer, self.token_ids, params.skip_special_tokens)

    @property
    def finished(self) -> bool:
        return self.output.finish_reason is not None

    @property
    def has_mask(self) -> bool:
        """Whether its grammar, if it has one, has said which tokens may come next."""
        return self.grammar is None or (
            self.grammar_client is not None and self.grammar_client.ready
        )

    @property
    def scores_prompt(self) -> bool:
        """Whether some of the prompt's log-probabilities are still owed."""
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length

    def for_device(self, row: int, computed: int, shared: int) -> NewRequest:
        """Describe the request for the runner, as it enters a row of the batch."""
        params = self.params
        biases = [
            (token, bias, self.max_length) for token, bias in (params.logit_bias or {}).items()
        ]
        min_length = min(self.prompt_length + params.min_tokens, self.max_length)
        biases += [(token, -math.inf, min_length) for token in {*self.stop_ids, *self.eos_ids}]
        return NewRequest(
            row,
            tuple(self.token_ids),
            self.prompt_length,
            self.max_length,
            computed,
            shared,
            self.finished,
            tuple(self.stop_ids),
            self.key,
            params.temperature,
            params.top_k,
            params.top_p,
            params.min_p,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
            biases,
            self.nudge,
            self._bans,
        )

    def blank_output(self, index: int) -> CompletionOutput:
        return CompletionOutput(index, logprobs=None if self.params.logprobs is None else [])

    def cancel(self) -> None:
        """Abort the request, from any thread. The scheduler frees its pages when it next looks."""
        self.output.finish_reason = self.output.finish_reason or "abort"

    def fail_grammar(self, cause: str) -> None:
        self.grammar_failure, delta = cause, self.blank_output(self.output.index)
        delta.finish_reason = FAILED
        self.on_round(delta)
        self.output.finish_reason = FAILED

    def error(self, config: TargetConfig, whose: str | None = None) -> AnswerError:
        """Make the error for a request that failed. Its message calls the request `whose`."""
        if self.grammar_failure is not None:
            return GrammarError.because(self.grammar_failure, whose)
        return sampling_error(self.invalid_id, config, whose or "this request")

    def forget_partial_scores(self) -> None:
        """Drop unfinished prompt logprobs, so that new weights do not add to the old ones'."""
        if self.scores_prompt:
            self.prompt_logprobs = [None]

    def add_prompt_logprobs(self, position: int, tokens: Sequence[SampledToken]) -> None:
        """Record prompt logprobs from `position` on. After a preemption, some come twice."""
        invalid = [each for each in tokens if self._invalid_id(each) is not None]
        if not all(math.isfinite(sampled.logprob) for sampled in tokens):
            self.add_round([SampledToken(NO_TOKEN, math.nan, 0, ())], accepted=0, drafted=0)
        elif invalid:
            self.add_round(invalid, accepted=0, drafted=0)
        elif self.prompt_logprobs is not None:
            new = tokens[len(self.prompt_logprobs) - position :]
            self.prompt_logprobs += [self._logprobs(c, self.params.prompt_logprobs) for c in new]

    def add_round(self, tokens: Sequence[SampledToken], accepted: int, drafted: int) -> None:
        """Take a round's tokens one at a time, as plain decoding would, up to the first stop."""
        delta, output = self.blank_output(self.output.index), self.output
        for sampled in tokens:
            if (invalid_id := self._invalid_id(sampled)) is not None:
                self.invalid_id, delta.finish_reason = invalid_id, FAILED
                break
            self.token_ids.append(sampled.token)
            delta.token_ids.append(sampled.token)
            if delta.logprobs is not None:
                delta.logprobs.append(self._logprobs(sampled, self.params.logprobs))
            delta.finish_reason, delta.stop_reason = self._ending(sampled.token)
            if delta.finish_reason:
                break
        if output.token_ids:  # the prefill is not a round
            delta.accepted.append(min(accepted, len(delta.token_ids)))
            self.drafted.append(drafted)
        delta.text = self._text.read(final=delta.finish_reason is not None)

        extend(output, delta)
        self.on_round(delta)
        if delta.finish_reason:
            output.stop_reason, output.finish_reason = delta.stop_reason, delta.finish_reason

    def _invalid_id(self, sampled: SampledToken) -> int | None:
        """Return the first of its ids that is not a token, if there is one."""
        if outside_vocabulary(sampled.token, self._vocab_size):
            return sampled.token
        for token, _ in sampled.top_logprobs:
            if outside_vocabulary(token, self._vocab_size):
                return token
        return None

    def _ending(self, token: int) -> tuple[str | None, int | str | None]:
        """Add a token to the text, and return the finish reason and stop reason that it gives."""
        if token in self.stop_ids:
            if self._detokenizer and self.params.include_stop_str_in_output:
                self._text.add(self._detokenizer.add(token), may_stop=False)
            return "stop", None if token in self.eos_ids and not self.params.ignore_eos else token
        may_stop = len(self.token_ids) - self.prompt_length > self.params.min_tokens
        if self._detokenizer and (stop := self._text.add(self._detokenizer.add(token), may_stop)):
            return "stop", stop
        return "length" if len(self.token_ids) >= self.max_length else None, None

    def _logprobs(self, sampled: SampledToken, alternatives: int | None) -> dict[int, Logprob]:
        ranked = {sampled.token: (sampled.logprob, sampled.rank)}
        for rank, (token, logprob) in enumerate(sampled.top_logprobs[:alternatives], start=1):
            ranked[token] = logprob, rank
        return {token: Logprob(*entry, self._spelling(token)) for token, entry in ranked.items()}

    def _spelling(self, token: int) -> str | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.spell(token)
