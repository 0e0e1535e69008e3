"""Refusing a keyword argument that a vLLM script may pass, with what to write instead."""

import difflib
import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, TypeVar, cast

from eaglejax.errors import LONGEST_REPR, EaglejaxError, short_repr

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

_TYPO_SIMILARITY = 0.8
_NAMES_BY_ADVICE = {
    # The engine's.
    "use num_blocks": "num_gpu_blocks_override kv_cache_memory_bytes",
    "use speculative_config": "speculative_model num_speculative_tokens spec_method spec_model "
    "spec_tokens ngram_prompt_lookup_max ngram_prompt_lookup_min",
    "use override_generation_config": "generation_config",
    "the tokenizer is always the model's own, at its revision": "tokenizer tokenizer_mode "
    "tokenizer_revision skip_tokenizer_init",
    "set HF_TOKEN, or run `hf auth login`": "hf_token",
    "edit config.json in a copy of the model's folder": "hf_overrides hf_config_path rope_scaling "
    "rope_theta",
    "prefill is always chunked, by max_num_batched_tokens": "enable_chunked_prefill",
    "leave it out, since get_metrics always works and nothing logs them": "disable_log_stats",
    "leave it out, since a preempted request is computed again": "swap_space",
    "a request may ask for up to 20": "max_logprobs",
    "to use an adapter, give it as the model": "enable_lora max_loras max_lora_rank lora_request",
    "only tensor_parallel_size spreads a model over devices": "pipeline_parallel_size "
    "data_parallel_size enable_expert_parallel distributed_executor_backend",
    "prompts are text or token ids": "limit_mm_per_prompt mm_processor_kwargs "
    "disable_chunked_mm_input allowed_local_media_path enable_prompt_embeds",
    # Those of `generate` and `chat`.
    "give each prompt as {'prompt_token_ids': [...]}": "prompt_token_ids",
    "requests run in order of arrival": "priority scheduling_policy",
    "use SamplingParams.truncate_prompt_tokens, or give token ids": "tokenization_kwargs",
    "leave it out, since the format is detected": "chat_template_content_format",
    "give it in chat_template_kwargs, with a conversation": "chat_template add_generation_prompt "
    "continue_final_message",
    # Those of `SamplingParams`.
    "use SamplingParams.structured_outputs": "guided_decoding guided_options_request",
    "use logit_bias, bad_words, allowed_token_ids or structured_outputs": "logits_processors",
    "use n, and choose by cumulative_logprob": "best_of",
    "leave it out, since text is always decoded": "detokenize",
    "leave it out, since no space is ever added": "spaces_between_special_tokens",
    "LLM.stream yields deltas, and AsyncLLM.generate all the output so far": "output_kind",
    "give the prompt a cache_salt of its own": "skip_reading_prefix_cache",
    "use max_tokens": "max_new_tokens",
    # Those of `StructuredOutputsParams`.
    "use grammar": "structural_tag",
    "set additionalProperties in the schema": "disable_additional_properties",
}
_ADVICE = {name: advice for advice, names in _NAMES_BY_ADVICE.items() for name in names.split()}


def refuses_other_arguments(function: Function) -> Function:
    """Make a method raise an `EaglejaxError` for a keyword that its signature lacks."""
    known = inspect.signature(function).parameters.keys() - {"self"}

    @wraps(function)
    def checked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            if name not in known:
                owner = f"{type(self).__name__}.{function.__name__}".removesuffix(".__init__")
                raise EaglejaxError(
                    f"{short_repr(name)} is not supported by {owner}: {_advice(name, known)}"
                )
        return function(self, *args, **kwargs)

    return cast(Function, checked)


def refuses_other_fields(kind: Class) -> Class:
    """Do the same for a dataclass's constructor."""
    kind.__init__ = refuses_other_arguments(kind.__init__)  # type: ignore[misc]
    return kind


def _advice(name: str, known: Collection[str]) -> str:
    if name in _ADVICE:
        return _ADVICE[name]
    nearest = difflib.get_close_matches(name[:LONGEST_REPR], known, n=1, cutoff=_TYPO_SIMILARITY)
    return f"did you mean {nearest[0]!r}?" if nearest else f"it takes {', '.join(sorted(known))}"
