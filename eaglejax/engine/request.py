"""One sample of one prompt, from its arrival to its last token."""

import math
import random
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from eaglejax.decode.sample import outside_vocabulary
from eaglejax.decode.state import NO_TOKEN
from eaglejax.engine.outputs import FAILED, CompletionOutput, Logprob, extend
from eaglejax.engine.params import SamplingParams, checked_copy, stop_strings
from eaglejax.errors import UNSEEDED, EaglejaxError, check_token_ids
from eaglejax.grammar.client import GrammarClient
from eaglejax.grammar.messages import Grammar
from eaglejax.kvcache.allocator import salt_hash
from eaglejax.tokenizer.detokenizer import Detokenizer, TextStream
from eaglejax.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class SampledToken:
    """A token, and how the target rated it and the likeliest others."""

    token: int
    logprob: float
    rank: int
    likeliest: Sequence[tuple[int, float]]

    def invalid_id(self, vocab_size: int) -> int | None:
        """The first of its ids that is not a token, if there is one."""
        for token in (self.token, *(token for token, _ in self.likeliest)):
            if outside_vocabulary(token, vocab_size):
                return token
        return None


def seed_source(seed: int | None = None) -> random.Random:
    """Where the requests that state no seed get theirs, in the order that they arrive."""
    return random.SystemRandom() if seed in UNSEEDED else random.Random(int(seed or 0) % 2**64)


@dataclass(frozen=True)
class RequestRules:
    """What the model and the pool allow."""

    vocab_size: int
    eos_ids: tuple[int, ...]
    max_model_len: int
    pool_tokens: int
    tokenizer: Tokenizer | None
    skip_special_tokens: bool = True  # in the text, and so for stop strings
    seeds: random.Random = field(default_factory=seed_source)
    check_grammar: Callable[[Grammar], object] = lambda grammar: None  # raises for a bad one

    def samples(
        self, prompt: Sequence[int], params: SamplingParams, cache_salt: str | None = None
    ) -> list["Request"]:
        """The `n` requests for a prompt, or an error before any of them can be queued."""
        if not isinstance(params, SamplingParams):
            raise EaglejaxError(f"expected SamplingParams, not {type(params).__name__}")
        params = checked_copy(params, self.vocab_size, self.eos_ids)
        if params.stop and self.tokenizer is None:
            raise EaglejaxError("stop strings need a tokenizer, and this model has none")
        if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
            raise EaglejaxError(f"cache_salt must be a non-empty string, not {cache_salt!r}")
        if not prompt:
            raise EaglejaxError("the prompt is empty")
        limits = {"the model's context": self.max_model_len, "the whole KV pool": self.pool_tokens}
        if params.max_tokens is None and params.max_length is not None:
            limits["the max_length (which max_tokens overrules)"] = params.max_length
        for name, limit in limits.items():
            if len(prompt) >= limit:
                raise EaglejaxError(
                    f"the prompt is too long: {len(prompt)} tokens leave no room for an answer "
                    f"in {name} of {limit}"
                )
        check_token_ids(prompt, self.vocab_size, "the prompt")
        grammar = params.structured_outputs.as_grammar() if params.structured_outputs else None
        if grammar:
            self.check_grammar(grammar)
        seed = self.seeds.getrandbits(64) if params.seed in UNSEEDED else int(params.seed or 0)
        family, salt = secrets.token_bytes(16), salt_hash(cache_salt)
        shared = family, self, salt, grammar
        return [Request(prompt, params, i, seed + i, *shared) for i in range(params.n)]


class Request:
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

        self.grammar = grammar
        self.guide: GrammarClient | None = None  # while it is in the batch, or about to be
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
        self._text, self._detokenizer = TextStream(stop_strings(params)), None
        if (tokenizer := rules.tokenizer) is not None:
            self._detokenizer = Detokenizer(tokenizer, self.token_ids, rules.skip_special_tokens)

    @property
    def finished(self) -> bool:
        return self.output.finish_reason is not None

    @property
    def has_mask(self) -> bool:
        """Whether it is known what the next token may be."""
        return self.grammar is None or (self.guide is not None and self.guide.ready)

    @property
    def scores_prompt(self) -> bool:
        """Whether some of the prompt's log-probabilities are still owed."""
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length

    def blank_output(self, index: int) -> CompletionOutput:
        return CompletionOutput(index, logprobs=None if self.params.logprobs is None else [])

    def cancel(self) -> None:
        """Safe at any moment: the scheduler frees the pages when it next looks."""
        self.output.finish_reason = self.output.finish_reason or "abort"

    def fail_grammar(self, cause: str) -> None:
        self.grammar_failure, delta = cause, self.blank_output(self.output.index)
        delta.finish_reason = FAILED
        self.on_round(delta)
        self.output.finish_reason = FAILED

    def forget_partial_scores(self) -> None:
        """New weights must not finish scoring a prompt that the old ones began."""
        if self.scores_prompt:
            self.prompt_logprobs = [None]

    def add_prompt_logprobs(self, position: int, choices: Sequence[SampledToken]) -> None:
        """The choices are for `position` onward. After a preemption, some come a second time."""
        invalid = [each for each in choices if each.invalid_id(self._vocab_size) is not None]
        if not all(math.isfinite(choice.logprob) for choice in choices):
            self.add_round([SampledToken(NO_TOKEN, math.nan, 0, ())], accepted=0, drafted=0)
        elif invalid:
            self.add_round(invalid, accepted=0, drafted=0)
        elif self.prompt_logprobs is not None:
            new = choices[len(self.prompt_logprobs) - position :]
            self.prompt_logprobs += [self._rated(c, self.params.prompt_logprobs) for c in new]

    def add_round(self, choices: Sequence[SampledToken], accepted: int, drafted: int) -> None:
        """Take a round's tokens one at a time, as plain decoding would, up to the first stop."""
        delta, output = self.blank_output(self.output.index), self.output
        for choice in choices:
            if (invalid_id := choice.invalid_id(self._vocab_size)) is not None:
                self.invalid_id, delta.finish_reason = invalid_id, FAILED
                break
            self.token_ids.append(choice.token)
            delta.token_ids.append(choice.token)
            if delta.logprobs is not None:
                delta.logprobs.append(self._rated(choice, self.params.logprobs))
            delta.finish_reason, delta.stop_reason = self._ending(choice.token)
            if delta.finish_reason:
                break
        if output.token_ids:  # the prompt's pass is not a round
            delta.accepted.append(min(accepted, len(delta.token_ids)))
            self.drafted.append(drafted)
        delta.text = self._text.read(final=delta.finish_reason is not None)

        extend(output, delta)
        self.on_round(delta)
        if delta.finish_reason:
            output.stop_reason, output.finish_reason = delta.stop_reason, delta.finish_reason

    def _ending(self, token: int) -> tuple[str | None, int | str | None]:
        if token in self.stop_ids:
            return "stop", None if token in self.eos_ids and not self.params.ignore_eos else token
        may_stop = len(self.token_ids) - self.prompt_length > self.params.min_tokens
        if self._detokenizer and (stop := self._text.add(self._detokenizer.add(token), may_stop)):
            return "stop", stop
        return "length" if len(self.token_ids) >= self.max_length else None, None

    def _rated(self, choice: SampledToken, alternatives: int | None) -> dict[int, Logprob]:
        rated = {choice.token: (choice.logprob, choice.rank)}
        for rank, (token, logprob) in enumerate(choice.likeliest[:alternatives], start=1):
            rated[token] = logprob, rank
        return {token: Logprob(*rating, self._spelling(token)) for token, rating in rated.items()}

    def _spelling(self, token: int) -> str | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.spell(token)
