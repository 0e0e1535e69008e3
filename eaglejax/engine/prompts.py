"""The forms that a prompt may take, each turned into token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from eaglejax.engine.pair import Pair
from eaglejax.errors import EaglejaxError
from eaglejax.models.tokenizer import Message

Conversation = Sequence[Message]


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    text: str | None = None
    source: str | None = None  # what to call it in an error


def read_prompt(pair: Pair, prompt: object, context: int | None = None) -> Prompt:
    """Given the `context`, text that is far longer is refused without being read to its end."""
    if isinstance(prompt, Mapping) and list(prompt) == ["prompt"]:
        prompt = prompt["prompt"]
    if isinstance(prompt, str):
        _refuse_if_huge(pair, prompt, context)
        # A tokenizer that adds a first token would hide an empty prompt.
        return Prompt(pair.text_tokenizer().encode(prompt) if prompt else [], prompt)
    if isinstance(prompt, Mapping) and "role" in prompt:
        raise EaglejaxError("a message is not a prompt: give conversations to `chat`")
    if not isinstance(prompt, Mapping) or list(prompt) != ["prompt_token_ids"]:
        raise EaglejaxError("a prompt is a string, or {'prompt_token_ids': [...]}")
    token_ids = prompt["prompt_token_ids"]
    token_ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if not isinstance(token_ids, list | tuple | range):
        raise EaglejaxError("prompt_token_ids must be a list of token ids")
    return Prompt(token_ids)


def read_chat(
    pair: Pair,
    messages: Conversation,
    template_kwargs: Mapping[str, Any] | None = None,
    context: int | None = None,
) -> Prompt:
    if not isinstance(template_kwargs, Mapping | None):
        raise EaglejaxError(f"chat_template_kwargs must be a dict, not {template_kwargs!r}")
    tokenizer = pair.text_tokenizer()
    text = tokenizer.render_chat(messages, **(template_kwargs or {}))
    _refuse_if_huge(pair, text, context)
    return Prompt(tokenizer.encode(text, add_special_tokens=False), text)


def read_question(pair: Pair, text: str) -> Prompt:
    """Text as the user's turn, if the model has a chat template; otherwise as it is."""
    if text and pair.text_tokenizer().has_chat_template:
        return read_chat(pair, [{"role": "user", "content": text}])
    return read_prompt(pair, text)


def is_conversation(messages: object) -> bool:
    """As opposed to a list of conversations."""
    return not (
        isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    )


def _refuse_if_huge(pair: Pair, text: str, context: int | None) -> None:
    """A megabyte takes seconds and hundreds of megabytes to tokenise, so try its start first."""
    if context is None:
        return
    characters = 16 * context
    while characters < len(text):
        # The cut may change the tokens beside it, but not half of them all.
        if len(pair.text_tokenizer().encode(text[:characters])) > 2 * context:
            raise EaglejaxError(f"the prompt is too long: it far exceeds the context of {context}")
        characters *= 4
