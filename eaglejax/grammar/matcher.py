"""A wrapper of llguidance that raises where it fails silently. Only `worker` runs this."""

import copy
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.gbnf import is_gbnf
from eaglejax.grammar.gbnf_to_lark import gbnf_to_lark
from eaglejax.grammar.json_schema import adapt_schema, read_schema
from eaglejax.grammar.lark import adapt_lark, regex_literal
from eaglejax.grammar.limits import time_limit
from eaglejax.grammar.messages import Grammar, Mask, Vocabulary, mask_words
from eaglejax.grammar.thought import ThoughtGate, TokenTexts

DEAD_END = "it allows no next token, although the answer is not complete"
# With a lexeme for each character, a mask exceeds llguidance's caps. Time limits replace them.
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=10**6, step_max_items=10**8)


class TokenIndex:
    """A vocabulary, indexed for llguidance to compute masks. Indexing takes a second or so."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        read = LLTokenizer(vocabulary.tokenizer_json, eos_token=0, slices=[])
        # llguidance takes any added token like `<table>` for a special one, whatever its flag says.
        tags = {
            token: text
            for token, text in vocabulary.added_text.items()
            if read.is_special_token(token) and "\ufffd" not in text  # not a piece of a character
        }
        exact = _ExactTokenizer(read, tags)
        self.tokenizer = LLTokenizer(TokenizerWrapper(exact))
        self.texts = TokenTexts(exact.tokens)
        self.tag_ids = {read.decode_str([token]): token for token in tags}
        self.eos_ids = frozenset(vocabulary.eos_ids)
        self._eos_bits = sum(1 << token for token in self.eos_ids)
        shared = min(vocabulary.size, read.vocab_size)  # either may have more
        self._text_bits = (1 << shared) - 1 & ~self._eos_bits
        self._bytes = 4 * mask_words(vocabulary.size)

    def mask(self, found: int, may_end: bool) -> tuple[Mask, int]:
        """Turn llguidance's bitmask into the model's, and count the tokens that it allows.

        An EOS is allowed only if the output may end, even one that the grammar could take as text.
        """
        bits = found & self._text_bits | self._eos_bits * may_end
        return bits.to_bytes(self._bytes, "little"), bits.bit_count()


class _ExactTokenizer:
    """The tokenizer that llguidance calls on fixed text, whose tokens it then forces.

    They must spell the text exactly. The model's own tokenizer may not: it normalises Unicode, and
    takes `<eos>` for a special token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: LLTokenizer, tags: dict[int, str]) -> None:
        ids = range(tokenizer.vocab_size)
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.decode_bytes([token]) for token in ids]
        for token, text in tags.items():
            self.tokens[token] = text.encode()
        self._special = set(filter(tokenizer.is_special_token, ids)) - tags.keys()
        self.special_token_ids = sorted(self._special)
        # A dummy EOS, since `TokenIndex.mask` handles the real ones.
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"<end>")
        self.special_token_ids.append(self.eos_token_id)

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._tokenizer.tokenize_bytes(text)
        if self._special.isdisjoint(tokens) and b"".join(self.tokens[t] for t in tokens) == text:
            return tokens
        return self._tokenizer.greedy_tokenize(text.decode())


class Matcher:
    """A compiled grammar, and how far the output has advanced through it.

    The parts of an `any` grammar have a matcher each, since in one they would share a lexer.
    """

    def __init__(self, alphabet: TokenIndex, grammar: Grammar, seconds: float) -> None:
        self.alphabet = alphabet
        self._gate: ThoughtGate | None = None
        with time_limit(seconds):
            parts = grammar.parts if grammar.kind == "any" else [grammar]
            compiled = partial(LLMatcher, alphabet.tokenizer, log_level=0, limits=_LIMITS)
            self._matchers = [compiled(_definition(part, alphabet)) for part in parts]
        self._check()
        if grammar.thought is not None:
            self.allowed()  # so that a grammar which allows nothing fails now
            self._gate = ThoughtGate.start(grammar.thought, alphabet.texts)

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._gate = self._gate and self._gate.after(token)
            if self._gate is None:
                with time_limit():
                    self._consume(token)
        self._check()

    def after(self, draft: int) -> "Matcher":
        """Return a copy that has advanced by one token.

        `rollback` would not do: after it, llguidance 1.9 may return another branch's cached mask.
        """
        branch = copy.copy(self)
        if not self._is_thinking:
            branch._matchers = [matcher.deep_copy() for matcher in self._matchers]
        branch.advance([draft])
        return branch

    def allowed(self) -> tuple[Mask, int]:
        """Return the next token's mask, and how many tokens it allows."""
        bits, may_end = 0, False
        with time_limit():
            for matcher in () if self._is_thinking else self._matchers:
                bits |= int.from_bytes(matcher.compute_bitmask(), "little")
                may_end |= matcher.is_accepting()
        self._check()
        mask, count = self.alphabet.mask(self._gate.allow(bits) if self._gate else bits, may_end)
        if not count:
            raise EaglejaxError(DEAD_END)
        return mask, count

    @property
    def _is_thinking(self) -> bool:
        return self._gate is not None and self._gate.is_thinking

    def _consume(self, token: int) -> None:
        if len(self._matchers) > 1:
            fitting = [matcher for matcher in self._matchers if matcher.validate_tokens([token])]
            self._matchers = fitting or self._matchers
        for matcher in self._matchers:
            matcher.consume_token(token)

    def _check(self) -> None:
        """Raise if a matcher has failed. It would allow only EOS, as if it had finished."""
        for matcher in self._matchers:
            if matcher.is_error():
                error = matcher.get_error().removesuffix("<non-verbose/>")
                raise EaglejaxError(DEAD_END if error.startswith("NoExtension") else error)


def _definition(grammar: Grammar, alphabet: TokenIndex) -> str:
    """Translate a grammar into llguidance's format."""
    match grammar.kind:
        case "json":
            schema = read_schema(grammar.text)
            adapt_schema(schema, close_objects=True)
            spacing: Any = {"whitespace_pattern": grammar.whitespace}
            if not grammar.whitespace:
                spacing = {"whitespace_flexible": False}
            if grammar.whitespace is None:
                spacing |= {"item_separator": ", ", "key_separator": ": "}
            return LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=spacing)
        case "regex":
            return _lark_regex(grammar.text)
        case "choice":  # as one regex: a rule for each choice would allow only 2,000
            return _lark_regex("|".join(map(regex_literal, json.loads(grammar.text))))
        case "lark":
            parts = (json.loads(_definition(part, alphabet))["grammars"] for part in grammar.parts)
            named = [part | {"name": f"part{index}"} for index, (part,) in enumerate(parts)]
            return json.dumps({"grammars": [{"lark_grammar": grammar.text}, *named]})
    if is_gbnf(grammar.text):
        return gbnf_to_lark(grammar.text)
    return LLMatcher.grammar_from_lark(adapt_lark(grammar.text, alphabet.tag_ids))


def _lark_regex(pattern: str) -> str:
    r"""Wrap a regex as a Lark grammar. `\d` is an ASCII digit, as in a schema's `pattern`."""
    return f"start: /{llguidance.regex_to_lark(pattern, 'd') or '()'}/"
