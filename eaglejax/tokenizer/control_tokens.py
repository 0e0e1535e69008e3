"""Stops a message's text from injecting control tokens, such as `<|im_end|>`, into a prompt.

A control token is a special token, or an added token that the template uses. The caller's strings
get a `MARK` wherever one could begin or end. The template copies the marks, so any control token
that is whole in its output is its own. The others are *escaped*: they are encoded as plain text.

Transformers' `sanitize_control_tokens` marks only whole tokens in values. That leaves dict keys,
such as a tool call's argument names, and tokens split over two parts of a message. It also hides
an earlier reply's `</think>` from the template.
"""

import dataclasses
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

from eaglejax.errors import EaglejaxError

# Digits pass through `tojson`, `upper` and `repr` unchanged. Being random, they are in no prompt.
MARK = str(10**17 + secrets.randbelow(9 * 10**17))

_ROLES = {"system", "developer", "user", "assistant", "tool"}
_KEYS = {"role", "content", "type", "text", "reasoning", "reasoning_content", "thinking"}
_THOUGHT_OR_CALL = re.compile("think|thought|channel|call|tool.sep|arg_", re.IGNORECASE)
_LONGEST_WORD = 256  # characters: no token's name is longer


def unescaped(text: str) -> str:
    return text.replace(MARK, "")


class ControlTokens:
    """The control tokens of a Transformers tokenizer, under the Jinja source `template`."""

    def __init__(self, backend: Any, template: str) -> None:
        self._pipeline = backend.backend_tokenizer
        self._added = self._pipeline.get_added_tokens_decoder()
        self._unknown_id = backend.unk_token_id
        listed = backend.chat_control_tokens or ()
        added = (token.content for token in self._added.values())
        self.of_template = {each for each in added if each in listed or _is_used(each, template)}
        self._ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.special or token.content in self.of_template
        }
        special = {token.content for token in self._added.values() if token.special}

        # A token of one character has no inside for a mark, so the mark follows it.
        single = "".join(f"|{re.escape(t)}(?!{MARK})" for t in self._ids if len(t) == 1)
        any_token = _any_of([token for token in self._ids if len(token) > 1]) + single
        self._token = re.compile(f"({any_token})")
        self._first_character = re.compile(f"(?={any_token}).", re.DOTALL)
        self._openers = _punctuation(token[0] for token in self._ids)
        self._closers = _punctuation(token[-1] for token in self._ids if len(token) > 1)
        # `'<' ~ key ~ '>'` makes a token of a bare word. But templates branch on those they name.
        self._token_names = set(map(_name, self._ids)) - {""}
        self._keywords = {*re.findall(r"""['".](\w+)""", template.lower()), *_ROLES, *_KEYS}
        # These end no turn. Instructions name them, replies hold them, and templates look for them.
        in_replies = {*filter(_THOUGHT_OR_CALL.search, self._ids), "<think>", "</think>"}
        self._in_replies = re.compile(f"({_any_of(in_replies - special)})")
        self.not_in_replies = sorted(self._ids.keys() - (in_replies - special))

    def mark_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Mark a message. Content keeps its thinking and tool-call tokens, except a tool's."""
        keeps_markers = message["role"] != "tool"
        return {
            self.mark(key): self.mark(value, keeps_markers and key == "content")
            for key, value in message.items()
        }

    def mark(self, value: Any, keeps_markers: bool = False) -> Any:
        """Copy a template's input with every string marked, dict keys included."""
        if isinstance(value, str):
            pieces = self._in_replies.split(value) if keeps_markers else [value]
            pieces[::2] = map(self._mark_text, pieces[::2])
            return "".join(pieces)
        # Transformers hands these to the template as dicts.
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        elif callable(getattr(value, "model_dump", None)):
            value = value.model_dump()
        try:
            if isinstance(value, Mapping):
                return {
                    self.mark(key): self.mark(item, keeps_markers) for key, item in value.items()
                }
            if isinstance(value, list):
                return [self.mark(item, keeps_markers) for item in value]
            if isinstance(value, tuple):
                return tuple(self.mark(item, keeps_markers) for item in value)
        except RecursionError:
            raise EaglejaxError("the conversation is nested too deeply") from None
        return value

    def escape(self, rendered: str) -> str:
        """Reduce a template's output to one mark in each control token that it did not write."""
        pieces = self._token.split(rendered)
        pieces[::2] = (self._break_tokens(unescaped(piece)) for piece in pieces[::2])
        return "".join(pieces)

    def find(self, text: str) -> list[str]:
        """The control tokens in `text` that are not escaped."""
        return self._token.findall(text)

    def count(self, token_ids: Iterable[int]) -> int:
        return sum(map(self._forgeable.__contains__, token_ids))

    def encode(self, escaped: str) -> list[int]:
        """Tokenise text such that its only control tokens are those that `find` returns."""
        pipeline, added_ids = self._aliased
        aliased = self._token.sub(lambda token: _alias(self._ids[token[0]]), escaped)
        token_ids, model = [], pipeline.model
        for token_id in pipeline.encode(unescaped(aliased), add_special_tokens=False).ids:
            if token_id in self._forgeable and model.id_to_token(token_id) is not None:
                # The model's own vocabulary has it too, as a Unigram's does: spell it out.
                letters = model.id_to_token(token_id)
                token_ids += [token.id for letter in letters for token in model.tokenize(letter)]
            else:
                token_ids.append(added_ids.get(token_id, token_id))
        return token_ids

    @cached_property
    def _forgeable(self) -> frozenset[int]:
        """The control tokens' ids, less the unknown token, which any text may produce."""
        return frozenset(self._ids.values()) - {self._unknown_id}

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A pipeline that knows control tokens only by secret names, and its added tokens' ids.

        One pass over the whole text splits it as the original would, leading spaces included.
        """
        original = self._pipeline
        pipeline = tokenizers.Tokenizer(original.model)  # shared, not copied
        pipeline.normalizer, pipeline.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = dict(self._added)
        for token_id in self._ids.values():
            strips = {"lstrip": added[token_id].lstrip, "rstrip": added[token_id].rstrip}
            added[token_id] = tokenizers.AddedToken(_alias(token_id), normalized=False, **strips)
        pipeline.add_tokens(list(added.values()))
        return pipeline, {pipeline.token_to_id(t.content): t_id for t_id, t in added.items()}

    def _mark_text(self, text: str) -> str:
        is_short = len(text) <= _LONGEST_WORD
        if is_short and _name(text) in self._token_names and text.lower() not in self._keywords:
            text = re.sub(r"\w", rf"\g<0>{MARK}", text, count=1)
        # Every bracket, since a template may join two strings, or cut the middle out of one.
        for opener in self._openers:
            text = text.replace(opener, opener + MARK)
        for closer in self._closers:
            text = text.replace(closer, MARK + closer)
        return self._break_tokens(text)

    def _break_tokens(self, text: str) -> str:
        return self._first_character.sub(rf"\g<0>{MARK}", text)


def _is_used(token: str, template: str) -> bool:
    """Whether a template writes an added token, whole or from a role, as in `<|{{ role }}|>`."""
    is_markup = bool(_punctuation(token))  # Gemma has added tokens of line breaks alone
    return is_markup and (token in template or _name(token).lower() in _ROLES)


def _name(token: str) -> str:
    """A token without its brackets."""
    return re.sub(r"^\W+|\W+$", "", token)


def _punctuation(characters: Iterable[str]) -> set[str]:
    return set(re.findall(r"[^\w\s]", "".join(characters)))


def _alias(token_id: int) -> str:
    return f"<{MARK[::-1]}:{token_id}>"


def _any_of(words: Collection[str]) -> str:
    """A regex for the longest of `words`, as a trie: some tokenizers have thousands."""
    if not any(words):
        return "" if words else "(?!)"
    groups = groupby(sorted(filter(None, words)), key=lambda word: word[0])
    branches = [re.escape(first) + _any_of([w[1:] for w in group]) for first, group in groups]
    return f"(?:{'|'.join(branches)}){'?' if '' in words else ''}"
