"""`SamplingParams`: the settings of one request, and their checks."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from eaglejax.errors import (
    SAMPLING_CHECKS,
    EaglejaxError,
    check_flag,
    check_integer,
    check_number,
    check_seed,
    check_token_ids,
    short_repr,
)
from eaglejax.grammar.params import StructuredOutputsParams
from eaglejax.utils.unsupported import refuses_other_fields

# These size arrays on the device.
MAX_LOGPROBS = 20
MAX_STOP_IDS = 128
MAX_BIASES = 1024
MAX_BAD_WORD_TOKENS = 4096

MAX_BIAS = 100  # vLLM clamps to this
MAX_SAMPLES = 16_384
MAX_BAD_WORD_CHARACTERS = 16 * MAX_BAD_WORD_TOKENS  # so that a huge list is refused untokenised
ID_LISTS = list | tuple | set | frozenset | range


@refuses_other_fields
@dataclass(kw_only=True)
class SamplingParams:
    """How to sample, with vLLM's names and meanings. But by default `max_tokens` is no cap."""

    n: int = 1  # sample i uses seed + i
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = None
    max_length: int | None = None  # Transformers': caps prompt plus answer, if `max_tokens` is None
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True  # in the text, and so for stop strings
    include_stop_str_in_output: bool = False
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Collection[int] | None = None
    truncate_prompt_tokens: int | None = None  # keeps the last ones; -1 keeps as many as fit

    def __post_init__(self) -> None:
        for name, check in SAMPLING_CHECKS.items():
            check(name, getattr(self, name))
        check_integer("n", self.n, 1, MAX_SAMPLES)
        check_integer("min_tokens", self.min_tokens, 0)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0, above=True)
        check_seed(self.seed)
        if self.max_length is not None:
            check_integer("max_length", self.max_length, 1)
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                raise EaglejaxError(
                    f"min_tokens {self.min_tokens} exceeds max_tokens {self.max_tokens}"
                )
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is True:  # as in vLLM
                setattr(self, name, 1)
            if (count := getattr(self, name)) is not None:
                check_integer(name, count, 0, MAX_LOGPROBS)
        for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"):
            check_flag(name, getattr(self, name))
        if (kept := self.truncate_prompt_tokens) is not None:
            check_integer("truncate_prompt_tokens", kept, -math.inf)
            if kept < 1 and kept != -1:
                raise EaglejaxError(f"truncate_prompt_tokens must be -1 or at least 1, not {kept}")
        self._check_collections()
        self._check_bans()
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise EaglejaxError("structured_outputs must be an eaglejax.StructuredOutputsParams")
        if self.structured_outputs and self.ignore_eos:
            raise EaglejaxError(
                "ignore_eos conflicts with structured_outputs, which ends on an EOS"
            )

    def _check_collections(self) -> None:
        if not isinstance(self.stop, str | list | tuple | None) or not all(
            isinstance(text, str) and text for text in stop_strings(self)
        ):
            raise EaglejaxError("stop must be a non-empty string, or a list of them")
        if not isinstance(self.stop_token_ids, ID_LISTS | None):
            raise EaglejaxError("stop_token_ids must be a list of token ids")
        if not isinstance(self.logit_bias, Mapping | None):
            raise EaglejaxError("logit_bias must be a dict from token id to bias")
        if len(self.logit_bias or ()) > MAX_BIASES:
            raise EaglejaxError(f"logit_bias may name at most {MAX_BIASES} tokens")
        for token, bias in (self.logit_bias or {}).items():
            check_number(f"logit_bias[{short_repr(token)}]", _clamped(bias), -MAX_BIAS)

    def _check_bans(self) -> None:
        if (allowed := self.allowed_token_ids) is not None:
            if getattr(allowed, "ndim", 0) == 1:
                self.allowed_token_ids = allowed = cast(Any, allowed).tolist()
            if not isinstance(allowed, ID_LISTS) or not allowed:
                raise EaglejaxError("allowed_token_ids must be a list of at least one token id")
        words = () if self.bad_words is None else self.bad_words
        if not isinstance(words, list | tuple) or not all(isinstance(w, str) and w for w in words):
            raise EaglejaxError("bad_words must be a list of non-empty strings")
        if len(words) > MAX_BAD_WORD_TOKENS or sum(map(len, words)) > MAX_BAD_WORD_CHARACTERS:
            raise EaglejaxError(
                f"bad_words may have at most {MAX_BAD_WORD_TOKENS} tokens, and "
                f"{MAX_BAD_WORD_CHARACTERS} characters"
            )


def with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
    """Fill in a model's defaults, except those that would overrule or contradict `given`."""
    inherited = dict(defaults)
    if "max_length" in given:
        inherited["max_tokens"] = None
    if isinstance(most := given.get("max_tokens"), int) and most > 0:
        least = inherited.get("min_tokens", 0)
        inherited["min_tokens"] = min(least, most) if isinstance(least, int) else least
    return SamplingParams(**{**inherited, **given})


def _clamped(bias: Any) -> Any:
    """Clamp a bias, since minus infinity is a usual way to ban a token. Leave a non-number."""
    is_number = isinstance(bias, numbers.Real)
    if is_number and abs(bias) > MAX_BIAS:
        return MAX_BIAS if bias > 0 else -MAX_BIAS
    return bias


def stop_strings(params: SamplingParams) -> tuple[str, ...]:
    return (params.stop,) if isinstance(params.stop, str) else tuple(params.stop or ())


def checked_copy(params: SamplingParams, vocab_size: int, eos_ids: Sequence[int]) -> SamplingParams:
    """Check `params` against the model, and copy it: the caller may go on editing its own."""
    # NumPy's numbers would wrap in our sums. `replace` checks the fields again.
    plain = {name: value.item() for name, value in vars(params).items() if _is_numpy_number(value)}
    params = replace(params, **plain)
    check_token_ids(params.stop_token_ids or (), vocab_size, "stop_token_ids")
    check_token_ids(params.logit_bias or (), vocab_size, "logit_bias")
    if len({*eos_ids, *(params.stop_token_ids or ())}) > MAX_STOP_IDS:
        raise EaglejaxError(f"stop_token_ids and the EOS ids may number at most {MAX_STOP_IDS}")
    stop_ids = tuple(map(int, params.stop_token_ids or ()))
    bias = {int(token): _clamped(value) for token, value in (params.logit_bias or {}).items()}
    return replace(params, stop=stop_strings(params), stop_token_ids=stop_ids, logit_bias=bias)


def _is_numpy_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and hasattr(value, "item")
