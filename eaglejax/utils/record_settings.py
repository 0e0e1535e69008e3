"""Check the settings in a record of prompts or training data, so that none is silently ignored.

A record may carry any of the user's data, so an unknown key is not an error by itself. A key
that another engine would read as a setting is.
"""

import difflib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from eaglejax.errors import EaglejaxError
from eaglejax.utils.keys import normalise_key

_UNSUPPORTED = "it is not supported, so remove it, or rename it if it is data"
_FLATTEN = "put its fields in the record itself"

# The names are OpenAI's, vLLM's, SGLang's, Transformers', Anthropic's and llama.cpp's.
_NAMES_BY_ADVICE = {
    "name it 'max_tokens'": "max_new_tokens max_output_tokens max_gen_len max_gen_toks "
    "max_tokens_to_sample max_tokens_to_generate num_predict n_predict",
    "name it 'min_tokens'": "min_new_tokens min_length",
    "name it 'stop'": "stop_sequences stop_sequence stop_strings stop_words until",
    "name it 'system'": "system_message system_instruction instructions",
    "name it 'stop_token_ids'": "eos_token_id eos_token_ids stop_ids",
    "name it 'n'": "num_return_sequences candidate_count",
    "name it 'seed'": "random_seed sampling_seed",
    "name it 'temperature'": "temp",
    "name it 'repetition_penalty'": "repeat_penalty",
    "give the count as 'logprobs'": "top_logprobs return_logprob",
    "give a 'temperature', which is 0 for greedy decoding": "do_sample",
    "give it in 'structured_outputs'": "guided_json guided_regex guided_choice guided_grammar "
    "guided_decoding guided_whitespace_pattern json_schema response_schema regex grammar ebnf",
    "give it in 'chat_template_kwargs'": "enable_thinking reasoning_effort chat_template "
    "add_generation_prompt continue_final_message",
    "write them as 'tools'": "functions",
    _FLATTEN: "sampling_params extra_body extra_args vllm_xargs generation_config "
    "generation_kwargs gen_kwargs",
    _UNSUPPORTED: "best_of use_beam_search num_beams length_penalty early_stopping typical_p top_a "
    "no_repeat_ngram_size penalty_alpha bad_words_ids suppress_tokens "
    "logits_processors echo suffix tool_choice parallel_tool_calls function_call verbosity "
    "structural_tag add_special_tokens spaces_between_special_tokens detokenize "
    "thinking_token_budget lora_request lora_path multi_modal_data prompt_embeds",
}
_ADVICE = {
    normalise_key(name): advice
    for advice, names in _NAMES_BY_ADVICE.items()
    for name in names.split()
}
# These values ask for what eaglejax does anyway, so they are accepted.
_HARMLESS = {
    normalise_key(name): value
    for name, value in {
        "best_of": 1,
        "num_beams": 1,
        "length_penalty": 1.0,
        "use_beam_search": False,
        "echo": False,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "add_generation_prompt": True,
        "continue_final_message": False,
        "include_stop_str_in_output": False,
        "skip_special_tokens": True,
    }.items()
}
# Data sets use these names too, so they count as settings only by what they hold.
_WRAPPERS = ("body", "options", "parameters", "params", "config", "settings", "sampling", "kwargs")
_SETTINGS_IF_OBJECTS = ("reasoning", "thinking")
_TYPO_SIMILARITY = 0.9


def refuse_foreign_settings(
    record: Mapping[str, Any], ours: tuple[str, ...], reason: str | None = None
) -> None:
    """Raise for a key that is meant as a setting, but is not one of `ours`.

    The error gives the `reason`, or else says what to write instead.
    """
    for key, value in record.items():
        if key in ours or value in (None, "", [], {}):
            continue
        name, advice = normalise_key(key), _advice(key, ours)
        if name in _WRAPPERS and isinstance(value, dict):
            holds_settings = any(_advice(inner, ours) for inner in value)
            advice = _FLATTEN if holds_settings else None
        elif name in _SETTINGS_IF_OBJECTS and isinstance(value, dict):
            advice = _advice("enable_thinking", ours)
        if advice and not is_harmless(key, value):
            raise EaglejaxError(f"{key!r} would be ignored: {reason or advice}")


def is_harmless(key: str, value: object) -> bool:
    """Whether a setting asks only for what is done by default."""
    name = normalise_key(key)
    # Compare as text, because a table's cells are strings.
    return name in _HARMLESS and str(value).lower() == str(_HARMLESS[name]).lower()


def check_tools_once(record: Mapping[str, Any]) -> None:
    options = record.get("chat_template_kwargs")
    if record.get("tools") and isinstance(options, dict) and options.get("tools"):
        raise EaglejaxError("'tools' is given twice, once in 'chat_template_kwargs': keep one")


def with_system(messages: Any, system: object) -> Any:
    """Prepend a record's `system` message to `messages`. The caller checks malformed messages."""
    match messages:
        case [{"role": "system"} as first, *_] if system and first.get("content") != system:
            raise EaglejaxError("'system' is given twice, as a key and as a message: keep one")
        case [{"role": role}, *_] if system and role != "system":
            return [{"role": "system", "content": system}, *messages]
    return messages


@lru_cache(maxsize=1024)
def _advice(key: str, ours: tuple[str, ...]) -> str | None:
    """Say what to write instead of `key`, or return None if it does not look like a setting."""
    if advice := _ADVICE.get(normalise_key(key)):
        return advice
    names = {normalise_key(name): name for name in ours}
    nearest = difflib.get_close_matches(normalise_key(key), names, n=1, cutoff=_TYPO_SIMILARITY)
    return f"name it {names[nearest[0]]!r}, or something else if it is data" if nearest else None
