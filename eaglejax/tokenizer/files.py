"""Loads a folder's tokenizer as Transformers' `AutoTokenizer` does.

`AutoTokenizer` itself imports torch if that is installed, which costs seconds. So its choice of
class is repeated here for the supported families, and the tests compare the two.
"""

import logging
import os
from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateSyntaxError

from eaglejax.errors import EaglejaxError, error_context, one_line, short_repr
from eaglejax.utils.json_config import JsonConfig
from eaglejax.utils.textfiles import read_text

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
GENERIC = "TokenizersBackend"  # the files' pipeline as it is, with nothing rebuilt by a class
_GENERIC_NAMES = ("PreTrainedTokenizer", "PythonBackend", "MistralCommonBackend")
# By `model_type`: the class that Transformers takes whatever the files say, and if they name none.
_IMPOSED = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("mistral", "glm4_moe", "glm4_moe_lite"), GENERIC),
}
_USUAL = {
    **_IMPOSED,
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    **dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer"),
}
# The families whose class counts in a corpus's fingerprint. Adding one invalidates stored ones.
_FINGERPRINTED = ("qwen2", "qwen3", "qwen3_moe", "mistral", "glm4_moe", "gemma3", "gemma3_text")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def read_backend(folder: Path, class_name: str | None = None) -> Any:
    """Load the folder's Transformers tokenizer, by default as the class that suits it."""
    logging.getLogger("transformers").addFilter(_is_not_advice_to_install_torch)
    import transformers  # slow, so only when there is text

    name = class_name or _class_name(folder)
    reader: Any = getattr(transformers, name, None)
    if reader is None and "auto_map" in _settings(folder):
        raise EaglejaxError(
            f"the tokenizer in {folder} needs its own code ({name}), and eaglejax never runs a "
            "model's code, even with trust_remote_code"
        )
    if not (isinstance(reader, type) and issubclass(reader, transformers.TokenizersBackend)):
        reader = transformers.TokenizersBackend
    try:
        return reader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers reports damaged files as a bare Exception
        raise _unreadable(folder, error) from error


def read_template(given: object) -> str:
    """Return the chat template in a file, or as in vLLM, `given` itself if that is Jinja text."""
    logging.getLogger("transformers").addFilter(_is_not_advice_to_install_torch)
    from transformers.utils.chat_template_utils import render_jinja_template

    if not isinstance(given, str | PathLike):
        raise EaglejaxError(f"chat_template is a Jinja file or its text, not {short_repr(given)}")
    with error_context("chat_template"):
        is_text = isinstance(given, str) and _is_jinja(given)
        text = str(given) if is_text else read_text(Path(os.path.expanduser(given)))
        if not _is_jinja(text):
            raise EaglejaxError(f"{given} holds no Jinja")
        try:
            render_jinja_template([], chat_template=text)  # with no conversation, it only compiles
        except TemplateSyntaxError as error:
            raise EaglejaxError(f"line {error.lineno}: {error.message}") from None
    return text


def fingerprint_text(folder: Path, backend: Any) -> str:
    """The tokenizer as JSON, for a corpus's fingerprint. A family's new class does not change it.

    `backend` is what `read_backend` gave, and saves reading the files again.
    """
    if (name := _class_name(folder, _FINGERPRINTED)) != _class_name(folder):
        backend = read_backend(folder, name)
    return backend.backend_tokenizer.to_str()


def tokenizer_eos_ids(folder: Path) -> tuple[int, ...]:
    """The tokenizer's EOS, if it has one. vLLM stops at it, whatever the configs say."""
    given = _settings(folder)
    if "added_tokens_decoder" not in given:
        given |= JsonConfig.read_optional(folder / "special_tokens_map.json")
    eos = given.values.get("eos_token")
    eos = eos.get("content") if isinstance(eos, dict) else eos
    # Importing Transformers takes a second, which `load_target` is spared if the files are plain.
    if isinstance(eos, str) and (found := _listed_id(folder, given, eos)) is not None:
        return (found,)
    if not has_tokenizer(folder) or (eos is None and _class_name(folder) == GENERIC):
        return ()
    try:
        found = read_backend(folder).eos_token_id  # a class has a default of its own
    except EaglejaxError:  # token ids need no tokenizer, and text gets this error when it loads one
        return ()
    return () if found is None else (found,)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _class_name(folder: Path, families: Collection[str] = _USUAL) -> str:
    config, settings = JsonConfig.read_optional(folder / "config.json"), _settings(folder)
    family = given if (given := config.text("model_type", "")) in families else ""
    name = (config | settings).text("tokenizer_class", _USUAL.get(family, GENERIC))
    name = name.removesuffix("Fast")
    if not _maps_to_own_code(settings):  # then the files' label is believed
        is_mislabelled = name == "LlamaTokenizer" and _is_byte_level(folder)
        name = _IMPOSED.get(family, GENERIC if is_mislabelled else name)
    return GENERIC if name in _GENERIC_NAMES else name


def _maps_to_own_code(settings: JsonConfig) -> bool:
    mapped = settings.values.get("auto_map")
    return bool(mapped.get("AutoTokenizer") if isinstance(mapped, dict) else mapped)


def _listed_id(folder: Path, settings: JsonConfig, token: str) -> int | None:
    added = settings.section("added_tokens_decoder")
    for token_id in added.values:
        if token_id.isdecimal() and added.section(token_id).text("content", "") == token:
            return int(token_id)
    return _pipeline(folder).token_to_id(token) if (folder / "tokenizer.json").exists() else None


def _settings(folder: Path) -> JsonConfig:
    return JsonConfig.read_optional(folder / "tokenizer_config.json")


def _is_byte_level(folder: Path) -> bool:
    """Whether this is Llama 3's kind of tokenizer, which some files label with Llama 2's class."""
    path = folder / "tokenizer.json"
    return path.exists() and b'"ByteLevel"' in path.read_bytes()


def _pipeline(folder: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers reports damaged files as a bare Exception
        raise _unreadable(folder, error) from error


def _unreadable(folder: Path, error: Exception) -> EaglejaxError:
    return EaglejaxError(f"cannot read the tokenizer in {folder}: {one_line(error)}")


def _is_not_advice_to_install_torch(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("PyTorch was not found")
