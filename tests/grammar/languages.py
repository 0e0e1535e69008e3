"""Constraints that allow so few texts that all can be listed. The oracle needs no llguidance."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from eaglejax import StructuredOutputsParams
from tests import oracle
from tests.goldens import ids_of

EOS = 95  # the last byte of €, so it is also a piece of text


@dataclass(frozen=True)
class Language:
    form: StructuredOutputsParams
    texts: list

    @cached_property
    def _answers(self):
        return [[*ids_of(text), EOS] for text in self.texts]

    def allowed(self, output):
        return list({ids[len(output)] for ids in self._answers if ids[: len(output)] == output})

    def decode(self, target, prompt, params):
        return oracle.decode(target, prompt, params, limit=64, allowed=self.allowed)


def _words(*parts):
    return ["".join(each) for each in product(*parts)]


_CHOICES = ["", "a", "ab", "a.b*c", 'say "hi"\\', "café", "two\nlines", "[x]/(?"]
_DIGITS = "0123456789"
_ITEMS = [{"enum": ["red", "green", "grey"]}, {"type": "integer", "minimum": 0, "maximum": 120}]
_PAIR = {"type": "array", "prefixItems": _ITEMS, "items": False, "minItems": 2}
LANGUAGES = {
    "choice": Language(StructuredOutputsParams(choice=_CHOICES), _CHOICES),
    "regex": Language(
        StructuredOutputsParams(regex=r"[a-h]{2}/\d\d?( (on|off))?"),
        _words("abcdefgh", "abcdefgh", "/", _DIGITS, ["", *_DIGITS], ["", " on", " off"]),
    ),
    "lark": Language(
        StructuredOutputsParams(grammar='start: x "+" x "=" x\nx: "(" /[A-F]/ ")" | /[1-4]/'),
        _words(x := [*_words("(", "ABCDEF", ")"), *"1234"], "+", x, "=", x),
    ),
    "gbnf": Language(
        StructuredOutputsParams(grammar='root ::= word " " word\nword ::= [b-k] [aeiou] "t"?'),
        _words(word := _words("bcdefghijk", "aeiou", ["", "t"]), " ", word),
    ),
    "json": Language(
        StructuredOutputsParams(json=_PAIR, disable_any_whitespace=True),
        [json.dumps(pair) for pair in product(["red", "green", "grey"], range(121))],
    ),
}
