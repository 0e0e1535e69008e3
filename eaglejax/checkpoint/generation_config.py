"""Read `generation_config.json`: the tokens to suppress, and the defaults for sampling.

Every Transformers key that changes the output is either applied or refused. The other keys
concern speed, the form of Transformers' results, or a kind of search that is refused.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from eaglejax.utils.json_config import JsonConfig
from eaglejax.utils.textfiles import read_text

FILE = "generation_config.json"
SUPPRESSING_KEYS = ("suppress_tokens", "bad_words_ids")

# Each setting's name in the file, and in `SamplingParams`.
SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "max_length": "max_length",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
_DEFAULT_MAX_LENGTH = 20  # Transformers' own, which older versions wrote out

# Keys that we do not implement, each with the values at which it does nothing.
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "constraints": ([],),
    "force_words_ids": ([],),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "assistant_ensemble_weight": (1,),
    "min_length": (0, 1),  # it counts the prompt, which is never empty
    "max_time": (),
    "top_h": (),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "sequence_bias": ([], {}),
    "begin_suppress_tokens": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
}
_ONLY_IF_SAMPLING = ("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
KNOWN_KEYS = (
    *SAMPLING_KEYS,
    *SUPPRESSING_KEYS,
    *_NO_OP_VALUES,
    "do_sample",
    "eos_token_id",
    "cache_implementation",
)


def read_generation_config(folder: Path) -> JsonConfig | None:
    """Read the file. Return None if it is absent or empty, which Transformers treats alike."""
    path = folder / FILE
    return JsonConfig.read(path) if path.exists() and read_text(path).strip() else None


def suppressed_ids(
    config: JsonConfig, eos_ids: Collection[int], vocab_size: int
) -> tuple[int, ...]:
    """Return the tokens never to sample. As in Transformers, an EOS cannot be a bad word."""
    words = {word[0] for word in _bad_words(config) if len(word) == 1} - set(eos_ids)
    ids = sorted(i for i in {*config.token_ids("suppress_tokens"), *words} if i < vocab_size)
    if len(ids) == vocab_size:
        raise config.error("it suppresses every token of the vocabulary")
    return tuple(ids)


def sampling_defaults(config: JsonConfig) -> dict[str, Any]:
    """Return `SamplingParams` arguments. Refuse any other key that would change the output."""
    if key := next(_unsupported_keys(config), None):
        raise config.error(
            f"{key!r} set to {config.values[key]!r:.80} is not supported: to run without it, "
            f'pass override_generation_config={{"{key}": None}}, '
            f"or --override-generation-config '{{\"{key}\": null}}'"
        )
    if "max_new_tokens" in config or config.values.get("max_length") == _DEFAULT_MAX_LENGTH:
        config = config.without("max_length")
    defaults = {ours: config.values[key] for key, ours in SAMPLING_KEYS.items() if key in config}
    if _is_greedy(config):
        defaults["temperature"] = 0
    return defaults


def _is_greedy(config: JsonConfig) -> bool:
    """Whether `do_sample` is false. Without the key we sample, like vLLM, unlike Transformers."""
    return not config.flag("do_sample", True)


def _unsupported_keys(config: JsonConfig) -> Iterator[str]:
    overruled = set(_ONLY_IF_SAMPLING if _is_greedy(config) else ())
    if config.flag("do_sample"):
        overruled.add("penalty_alpha")
    if "min_new_tokens" in config:
        overruled.add("min_length")
    for key, no_ops in _NO_OP_VALUES.items():
        if key in config and key not in overruled and config.values[key] not in no_ops:
            yield key
    if any(len(word) > 1 for word in _bad_words(config)):
        yield "bad_words_ids"
    if config.values.get("cache_implementation") == "quantized":
        yield "cache_implementation"


def _bad_words(config: JsonConfig) -> list[tuple[int, ...]]:
    key = "bad_words_ids"
    words = config.values.get(key) or []
    if not isinstance(words, list | tuple):
        raise config.error(f"{key!r} must be a list of lists of token ids, not {words!r}")
    return [JsonConfig({key: word}, config.source).token_ids(key) for word in words]
