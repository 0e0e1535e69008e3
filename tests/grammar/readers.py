"""Grammars run in the test's own process, over a vocabulary of bytes and a few added tokens."""

from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from eaglejax import EaglejaxError, StructuredOutputsParams
from eaglejax.engine.grammars import _vocabulary
from eaglejax.grammar.matcher import Matcher, TokenIndex
from eaglejax.tokenizer import tokenizer

EOS = 256


@cache
def pipeline():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(["<eos>", "<turn>"])
    made.add_tokens([AddedToken(x, special=False) for x in ("<table>", "<think>", "</think>")])
    return made


@cache
def alphabet():
    wrapped = tokenizer.Tokenizer(PreTrainedTokenizerFast(tokenizer_object=pipeline()), Path())
    return TokenIndex(_vocabulary(wrapped, pipeline().get_vocab_size(), (EOS,)))


def start(**form):
    matcher = Matcher(alphabet(), StructuredOutputsParams(**form).as_grammar(), 60)
    matcher.allowed()
    return matcher


def next_tokens(matcher):
    """None at a dead end."""
    try:
        bits = int.from_bytes(matcher.allowed()[0], "little")
    except EaglejaxError:
        return None
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


def can_finish(matcher, text):
    """Whether each mask in turn allows this text's token, and the last allows EOS."""
    for token in [*pipeline().encode(text).ids, EOS]:
        if token not in (next_tokens(matcher) or ()):
            return False
        if token != EOS:
            matcher = matcher.after(token)
    return True


def random_answer(matcher, rng, limit=200):
    """None if it does not finish."""
    tokens = []
    while len(tokens) < limit and (legal := next_tokens(matcher)):
        if (token := rng.choice(legal)) == EOS:
            return pipeline().decode(tokens)
        matcher = matcher.after(token)
        tokens.append(token)
    return None
