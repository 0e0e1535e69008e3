"""The forms that a prompt may take, each turned into token ids."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from eaglejax.engine.loading import LoadedModels
from eaglejax.errors import EaglejaxError, check_flag, short_repr, unknown_name
from eaglejax.tokenizer.chat_template import Message, Tool
from eaglejax.tokenizer.control_tokens import unescaped
from eaglejax.tokenizer.files import read_template
from eaglejax.utils.record_settings import check_tools_once

Conversation = Sequence[Message]

NO_LIMIT = sys.maxsize  # as a `context`
# The most that a server tokenises only to count or truncate it, since that takes much memory.
MAX_SERVED_TOKENS = 2**18
PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
PROMPT_FORMS = "a prompt is a string, {'prompt': '...'} or {'prompt_token_ids': [...]}"


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt."""

    token_ids: Sequence[int]
    text: str | None = None
    source: str | None = None  # what to call it in an error
    cache_salt: str | None = None


def context_for(params: object, context: int | None) -> int | None:
    """Return the `context` to read a prompt with: one that will be truncated is never too long."""
    return NO_LIMIT if getattr(params, "truncate_prompt_tokens", None) else context


def read_prompt(
    loaded: LoadedModels,
    prompt: object,
    context: int | None = None,
    *,
    add_special_tokens: bool = True,
) -> Prompt:
    """Tokenise a string or a prompt dict. Text far longer than `context` is refused early."""
    given = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(given, Mapping) or not given:
        raise EaglejaxError(PROMPT_FORMS)
    if "role" in given:
        raise EaglejaxError("a message is not a prompt: give conversations to `chat`")
    for key in given.keys() - PROMPT_KEYS:
        raise unknown_name("key of a prompt", key, PROMPT_KEYS)
    text: Any = given.get("prompt")
    token_ids: Any = given.get("prompt_token_ids")
    if not isinstance(text, str | None) or (text is None and token_ids is None):
        raise EaglejaxError(PROMPT_FORMS)
    if token_ids is None:
        token_ids = []  # a tokenizer that adds a first token would hide an empty prompt
        if text:
            loaded.text_tokenizer().check_length(text, _context(loaded, context))
            token_ids = loaded.text_tokenizer().encode(text, add_special_tokens=add_special_tokens)
    token_ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if not isinstance(token_ids, list | tuple | range):
        raise EaglejaxError("prompt_token_ids must be a list of token ids")
    return Prompt(token_ids, text, cache_salt=given.get("cache_salt"))


def read_chat(
    loaded: LoadedModels,
    messages: Conversation,
    template_kwargs: Mapping[str, Any] | None = None,
    context: int | None = None,
    tools: Sequence[Tool] | None = None,
) -> Prompt:
    """Render a conversation with the model's chat template, and tokenise it."""
    options = template_options(template_kwargs)
    check_tools_once({"tools": tools, "chat_template_kwargs": template_kwargs})
    tokenizer = loaded.text_tokenizer()
    options |= {"tools": tools} if tools not in (None, []) else {}
    escaped = tokenizer.escape_chat(messages, options, _context(loaded, context))
    return Prompt(tokenizer.encode_chat(escaped, options), unescaped(escaped))


def template_options(template_kwargs: Mapping[str, Any] | None, **named: Any) -> dict[str, Any]:
    """Join `chat_template_kwargs` with the options that have arguments of their own."""
    if not isinstance(template_kwargs, Mapping | None):
        raise EaglejaxError(
            f"chat_template_kwargs must be a dict, not {short_repr(template_kwargs)}"
        )
    options = dict(template_kwargs or {})
    for name, value in named.items():
        if value is None:
            continue
        if name == "chat_template":
            value = read_template(value)
        else:
            check_flag(name, value)
        if options.setdefault(name, value) != value:
            raise EaglejaxError(f"{name} is given twice, once in chat_template_kwargs: keep one")
    if options.get("add_generation_prompt") and options.get("continue_final_message"):
        raise EaglejaxError("add_generation_prompt and continue_final_message cannot both be true")
    return options


def read_any(
    loaded: LoadedModels,
    prompt: object,
    template_kwargs: Mapping[str, Any] | None,
    context: int | None,
    tools: Sequence[Tool] | None,
) -> Prompt:
    """Tokenise either a plain prompt or a conversation."""
    if isinstance(prompt, list | tuple):
        return read_chat(loaded, prompt, template_kwargs, context, tools)
    if template_kwargs or tools:
        name = "tools" if tools else "chat_template_kwargs"
        raise EaglejaxError(f"{name} needs a list of messages, not a plain prompt")
    return read_prompt(loaded, prompt, context)


def read_question(loaded: LoadedModels, text: str) -> Prompt:
    """Tokenise text as a user's turn, or as it is if the model has no chat template."""
    if text and loaded.text_tokenizer().has_chat_template:
        return read_chat(loaded, [{"role": "user", "content": text}])
    return read_prompt(loaded, text)


def is_conversation(messages: object) -> bool:
    """True for one conversation, and False for a batch of them."""
    return not (
        isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    )


def _context(loaded: LoadedModels, given: int | None) -> int | None:
    """Return the engine's context if it is known, or else the model's, which is no smaller."""
    return given or (None if loaded.target is None else loaded.target.config.max_positions)
