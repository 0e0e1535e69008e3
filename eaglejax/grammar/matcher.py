"""llguidance, with its silent failures made loud. Only a grammar's own process imports this."""

import copy
import json
from collections.abc import Sequence
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.alphabet import Alphabet
from eaglejax.grammar.gbnf import is_gbnf
from eaglejax.grammar.gbnf_to_lark import gbnf_to_lark
from eaglejax.grammar.lark import adapt_lark
from eaglejax.grammar.limits import time_limit
from eaglejax.grammar.messages import Grammar, Mask
from eaglejax.grammar.schemas import adapt_schema, read_schema

NO_WAY_ON = "it allows no next token, although the answer is not complete"
# With a lexeme for each character, a mask passes llguidance's caps. Our limits on time stand in.
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=10**6, step_max_items=10**8)


class Matcher:
    """A grammar, and how far an answer has come in it."""

    def __init__(self, alphabet: Alphabet, grammar: Grammar, seconds: float) -> None:
        self.alphabet = alphabet
        with time_limit(seconds):
            definition = _definition(grammar, alphabet)
            self._matcher = LLMatcher(alphabet.tokenizer, definition, log_level=0, limits=_LIMITS)
        self._check()

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            with time_limit():
                self._matcher.consume_token(token)
        self._check()

    def after(self, draft: int) -> "Matcher":
        """A copy. After `rollback`, llguidance 1.9 may answer with another branch's cached mask."""
        branch = copy.copy(self)
        branch._matcher = self._matcher.deep_copy()
        branch.advance([draft])
        return branch

    def allowed(self) -> tuple[Mask, int]:
        """The next token's mask, and how many it allows."""
        with time_limit():
            found, may_end = self._matcher.compute_bitmask(), self._matcher.is_accepting()
        self._check()
        mask, count = self.alphabet.mask(found, may_end)
        if not count:
            raise EaglejaxError(NO_WAY_ON)
        return mask, count

    def _check(self) -> None:
        """A matcher that has failed allows only EOS, which would pass for a clean stop."""
        if self._matcher.is_error():
            error = self._matcher.get_error().removesuffix("<non-verbose/>")
            raise EaglejaxError(NO_WAY_ON if error.startswith("NoExtension") else error)


def _definition(grammar: Grammar, alphabet: Alphabet) -> str:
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
            return _lark_regex("|".join(map(_literal, json.loads(grammar.text))))
    if is_gbnf(grammar.text):
        return gbnf_to_lark(grammar.text)
    return LLMatcher.grammar_from_lark(adapt_lark(grammar.text, alphabet.tag_ids))


def _lark_regex(pattern: str) -> str:
    r"""`\d` is an ASCII digit, as in a schema's `pattern`."""
    return f"start: /{llguidance.regex_to_lark(pattern, 'd') or '()'}/"


def _literal(text: str) -> str:
    return "".join(c if c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)
