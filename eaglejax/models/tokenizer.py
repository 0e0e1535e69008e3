"""Text to token ids and back, and the chat template."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from eaglejax.errors import EaglejaxError, one_line

Message = Mapping[str, Any]

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    def __init__(self, backend: Any, folder: Path) -> None:
        self.backend = backend  # a transformers tokenizer
        self.folder = folder  # the model's, where its files are

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise EaglejaxError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        return self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        # The clean-up would rewrite text that has already been streamed.
        return self.backend.decode(
            list(token_ids),
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )

    @property
    def has_chat_template(self) -> bool:
        return bool(self.backend.chat_template)

    def render_chat(self, messages: Sequence[Message], **template_kwargs: Any) -> str:
        """The conversation as text, by default ending where the assistant's answer begins."""
        if not self.has_chat_template:
            raise EaglejaxError("this model has no chat template: give it a plain prompt")
        check_messages(messages)
        answer_next = not template_kwargs.get("continue_final_message")
        options = {"add_generation_prompt": answer_next, **template_kwargs, "tokenize": False}
        try:
            return self.backend.apply_chat_template([dict(m) for m in messages], **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise EaglejaxError(f"the chat template failed: {one_line(error)}") from error


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """The folder's tokenizer, or None if it has none."""
    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        return None
    logging.getLogger("transformers").addFilter(_is_not_advice_to_install_torch)
    import transformers  # slow, so only when there is text

    # tokenizer.json is the whole pipeline as the model was trained with it. AutoTokenizer would
    # rebuild parts of it from the class's defaults, and import torch if that is installed.
    whole = (folder / "tokenizer.json").exists()
    reader = transformers.PreTrainedTokenizerFast if whole else transformers.AutoTokenizer
    try:
        return Tokenizer(reader.from_pretrained(folder, trust_remote_code=False), folder)
    except Exception as error:  # tokenizers reports damaged files as a bare Exception
        raise EaglejaxError(f"cannot read the tokenizer in {folder}: {one_line(error)}") from error


def _is_not_advice_to_install_torch(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("PyTorch was not found")


def check_messages(messages: Sequence[Message]) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise EaglejaxError("a conversation is a list of at least one message")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise EaglejaxError(f"message {index} must be a dict with a 'role' and a 'content'")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise EaglejaxError(f"message {index} must have text as its 'content'")
