"""The `Tokenizer`, which encodes prompts and conversations, and decodes answers."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from eaglejax.errors import EaglejaxError
from eaglejax.tokenizer.chat_template import ChatTemplate, Message, Tool, text_parts
from eaglejax.tokenizer.control_tokens import MARK, ControlTokens, unescaped
from eaglejax.tokenizer.files import has_tokenizer, read_backend

# `check_length` passes text of up to this many characters for each token of context, and in all.
CHARACTERS_A_TOKEN, MOST_CHARACTERS = 16, 2**20
CHUNK_CHARACTERS = 2**16  # of longer text, counted at a time
CUT_TOKENS = 64  # far more than cutting text in two adds to its tokens

INCOMPLETE = "\ufffd"  # how a character decodes while some of its bytes are still to come
BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece's spelling of one byte
# Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class TooLongError(EaglejaxError):
    """Text was found not to fit the context before all of it was tokenised."""


class Tokenizer:
    """Wraps a Transformers tokenizer, adding length limits and escaping of control tokens."""

    def __init__(self, backend: Any, folder: Path, trust_special_tokens: bool = False) -> None:
        self.backend = backend  # a transformers tokenizer
        self.folder = folder  # the model's, where its files are
        self.pipeline = backend.backend_tokenizer  # the `tokenizers.Tokenizer` inside it
        self.trust_special_tokens = trust_special_tokens  # if so, messages are not escaped
        self._controls_under = lru_cache(maxsize=4)(partial(ControlTokens, backend))

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = self.pipeline.get_added_tokens_decoder()
        return frozenset(token_id for token_id, token in added.items() if token.special)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _check_unicode(text)
        return self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        # The clean-up would rewrite text that has already been streamed.
        return self.backend.decode(
            list(token_ids),
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )

    def spell(self, token_id: int) -> str:
        """One token's text as it reads inside an answer, with any leading space."""
        token, decoder = self.pipeline.id_to_token(token_id), self.pipeline.decoder
        if token is None or decoder is None:
            return token or ""
        # SentencePiece's decoders strip the space from whichever token comes first.
        return decoder.decode(["a", token]).removeprefix("a")

    def token_bytes(self, token_id: int) -> bytes:
        """One token's bytes, which may be part of a character. Empty for an id that is no token."""
        if INCOMPLETE not in (text := self.spell(token_id)):
            return text.encode()
        token = self.pipeline.id_to_token(token_id)
        if token_id in self._added_ids:
            return token.encode()
        if byte := BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        if all(letter in _BYTE_OF_LETTER for letter in token):
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        return text.encode()  # the token holds U+FFFD itself

    @cached_property
    def _added_ids(self) -> frozenset[int]:
        return frozenset(self.pipeline.get_added_tokens_decoder())

    def check_length(self, text: str, context: int | None) -> None:
        """Refuse text that is sure to exceed `context` tokens, tokenising no more than proves it.

        Tokenising takes about a second and 140 MB for each megabyte. Text that passes may still
        be too long.
        """
        if context is None or len(text) <= context:
            return
        if len(text) <= min(CHARACTERS_A_TOKEN * context, MOST_CHARACTERS):
            return
        _check_unicode(text)
        size, least = min(CHARACTERS_A_TOKEN * context, CHUNK_CHARACTERS), 0
        for start in range(0, len(text), size):
            chunk = text[start : start + size]
            tokens = len(self.encode(chunk.strip() if self._swallows_spaces else chunk))
            least += max(tokens - CUT_TOKENS, 0)
            if least > context:
                raise TooLongError(
                    f"the prompt is too long: it far exceeds the context of {context}"
                )

    @cached_property
    def _swallows_spaces(self) -> bool:
        """Whether some token takes in all the white space beside it, however much."""
        added = self.pipeline.get_added_tokens_decoder().values()
        return any(token.lstrip or token.rstrip for token in added)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.backend.chat_template)

    def render_chat(
        self, messages: Sequence[Message], /, tools: Sequence[Tool] | None = None, **options: Any
    ) -> str:
        """Render a conversation as text to read. For token ids, start from `escape_chat`."""
        template = ChatTemplate(self.backend, {**options, "tools": tools})
        return template.render(template.fit(messages))

    def escape_chat(
        self, messages: Sequence[Message], options: Mapping[str, Any], context: int | None = None
    ) -> str:
        """Render a conversation for `encode_chat`, with the caller's control tokens escaped.

        `options` are `apply_chat_template`'s. By default the text ends where the assistant's
        answer begins. Given a `context`, text that far exceeds it is refused.
        """
        template = ChatTemplate(self.backend, options)
        turns = template.fit(messages)
        try:
            text = template.render(turns)
        except EaglejaxError:
            if self.trust_special_tokens:
                raise
            self.check_length("".join(part for turn in turns for part in text_parts(turn)), context)
            text = ""  # the cause may be a control token in a message, which escaping mends
        self.check_length(text, context)
        if self.trust_special_tokens:
            return text
        controls = self.control_tokens(options.get("chat_template"))
        escaped = template.render_escaped(turns, controls)
        # Marks can change what a template does, as when it sorts keys. So they are used only
        # where they are needed, and other conversations get exactly Transformers' text.
        if text and MARK not in escaped and controls.find(text) == controls.find(escaped):
            return text
        self.check_length(unescaped(escaped), context)
        return escaped

    def encode_chat(self, escaped: str, options: Mapping[str, Any]) -> list[int]:
        """Encode what `escape_chat` returned, or a part of it."""
        token_ids = self.encode(unescaped(escaped), add_special_tokens=False)
        if self.trust_special_tokens:
            return token_ids
        controls = self.control_tokens(options.get("chat_template"))
        # Counted, since a normaliser can make a control token of other text.
        if MARK in escaped or controls.count(token_ids) > len(controls.find(escaped)):
            return controls.encode(escaped)
        return token_ids

    def control_tokens(self, other_template: str | None = None) -> ControlTokens:
        """The control tokens under the model's own chat templates and `other_template`."""
        own = self.backend.chat_template
        named = own.values() if isinstance(own, dict) else [own]
        templates = [*named, other_template]
        return self._controls_under("\n".join(each for each in templates if isinstance(each, str)))


def common_prefix_length(first: str, second: str) -> int:
    """How many leading characters two texts have in common."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def load_tokenizer(folder: Path, trust_special_tokens: bool = False) -> Tokenizer | None:
    """Load the folder's tokenizer. Return None if it has none."""
    if not has_tokenizer(folder):
        return None
    return Tokenizer(read_backend(folder), folder, trust_special_tokens)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise EaglejaxError(f"the prompt is not valid Unicode at character {error.start}") from None
