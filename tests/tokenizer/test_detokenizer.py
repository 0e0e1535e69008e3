"""Ids to text for each design of tokenizer, against `DecodeStream` driven as vLLM drives it."""

from functools import cache
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode

from eaglejax.tokenizer.detokenizer import Detokenizer
from eaglejax.tokenizer.tokenizer import Tokenizer

BYTES = list(dict.fromkeys("Aé€😀\ufffd".encode()))  # the first ids, in every design
SPECIAL, UNKNOWN = len(BYTES) + 5, len(BYTES) + 6
WORD, SPACED, LITERAL = len(BYTES), len(BYTES) + 1, len(BYTES) + 3
FALLBACK = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
DESIGNS = {
    "qwen": decoders.ByteLevel(),
    "gemma": decoders.Sequence(FALLBACK),
    "mistral": decoders.Sequence([*FALLBACK, decoders.Strip(" ", 1, 0)]),
    "metaspace": decoders.Metaspace(),
}


def spelt(text):
    return [BYTES.index(byte) for byte in text.encode()]


@cache
def tokenizer(design):
    pieces = [*(f"<0x{byte:02X}>" for byte in BYTES), "b", "▁b", "▁", "\ufffd", "é"]
    if design == "qwen":
        spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        letters = spell.pre_tokenize_str("Aé€😀\ufffd")[0][0]
        pieces = [*dict.fromkeys(letters), "b", "Ġb", "Ġâ", letters[-3:], "¬b"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    pipeline.add_special_tokens(["<s>"])
    pipeline.decoder = DESIGNS[design]
    return Tokenizer(SimpleNamespace(backend_tokenizer=pipeline), None)


def ours(design, prompt, tokens, skip=True):
    return list(map(Detokenizer(tokenizer(design), prompt, skip).add, tokens))


def vllms(design, prompt, tokens, skip=True):
    pipeline, stream = tokenizer(design).pipeline, decoders.DecodeStream(prompt, skip)
    for token in tokens:
        try:
            yield stream.step(pipeline, token) or ""
        except Exception:
            stream = decoders.DecodeStream(skip_special_tokens=skip)
            yield stream.step(pipeline, token) or ""


PHRASE = st.sampled_from([*([token] for token in range(UNKNOWN + 1)), *map(spelt, "é€😀\ufffd")])
RUNS = st.lists(st.tuples(PHRASE, st.sampled_from([1, 1, 1, 2, 7])), max_size=10)
IDS = RUNS.map(lambda runs: [token for phrase, count in runs for token in phrase * count])


@pytest.mark.parametrize("design", DESIGNS)
@settings(max_examples=150)
@given(IDS, IDS, st.booleans())
def test_each_token_shows_what_it_would_in_vllm(design, prompt, tokens, skip):
    if tokenizer(design).pipeline.decode(prompt, skip).endswith("\ufffd"):
        prompt = [*prompt, WORD]
    assert ours(design, prompt, tokens, skip) == list(vllms(design, prompt, tokens, skip))


def test_a_leading_space_depends_on_the_prompt_however_many_special_tokens_end_it():
    assert ours("mistral", [WORD, *[SPECIAL] * 20], [SPACED]) == [" b"]
    assert ours("mistral", [SPECIAL], [SPACED]) == ["b"]


@pytest.mark.parametrize("design", ["qwen", "gemma", "mistral"])
def test_a_prompt_that_ends_inside_a_character_is_not_repeated(design):
    """vLLM's text would begin with the whole prompt."""
    text = [WORD, SPACED, *spelt("€€€€😀")]
    for cut in range(1, 4):
        assert "".join(ours(design, text[:-cut], [*text[-cut:], WORD])) == "😀b"
    assert ours(design, [WORD, LITERAL], [WORD]) == ["b"]


BROKEN, LETTER = spelt("é")[1], spelt("A")[0]


@pytest.mark.parametrize("design", ["qwen", "mistral"])
@pytest.mark.parametrize(
    ("start", "phrase"),
    [
        *(([], [token]) for token in (SPECIAL, UNKNOWN, BROKEN, LITERAL, WORD + 2, LETTER)),
        ([], spelt("\ufffd")),
        ([], spelt("😀")),
        ([BROKEN], [LETTER]),
        ([], [BROKEN, LETTER, LITERAL]),
        ([], [BROKEN, SPECIAL]),
    ],
)
def test_the_work_is_linear_on_any_run(design, start, phrase, monkeypatch):
    decoded, decode = [], Detokenizer._decode

    class Counting:
        """The real one decodes all that it holds: what has shown nothing, and the last to show."""

        def __init__(self, *arguments, **named):
            self.stream, self.held = decoders.DecodeStream(*arguments, **named), []

        def step(self, pipeline, ids):
            self.held += ids if isinstance(ids, list) else [ids]
            decoded.append(len(self.held))
            if text := self.stream.step(pipeline, ids):
                self.held = []
            return text

    monkeypatch.setattr("eaglejax.tokenizer.detokenizer.DecodeStream", Counting)
    monkeypatch.setattr(
        Detokenizer, "_decode", lambda self, ids: (decoded.append(len(ids)), decode(self, ids))[1]
    )
    tokens = [*start, *phrase * 300, WORD]
    assert "".join(ours(design, [WORD] * 1000, tokens)).endswith("b")
    assert sum(decoded) < 20 * len(tokens)


@pytest.mark.parametrize("design", ["qwen", "gemma", "mistral"])
def test_a_tokens_bytes_are_true_even_for_a_piece_of_a_character(design):
    token_bytes = tokenizer(design).token_bytes
    assert b"".join(map(token_bytes, spelt("Aé€😀\ufffd"))) == "Aé€😀\ufffd".encode()
    found = list(map(token_bytes, [SPACED, LITERAL, SPECIAL, UNKNOWN]))
    assert found == [b" b", "\ufffd".encode(), b"<s>", b""]


def test_every_byte_of_a_byte_level_vocabulary_is_read_as_transformers_spells_it():
    letters = {letter: byte for byte, letter in bytes_to_unicode().items()}
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(letters | {"Ġâ": 256}, []))
    pipeline.add_tokens(["<é>"])
    pipeline.decoder = decoders.ByteLevel()
    token_bytes = Tokenizer(SimpleNamespace(backend_tokenizer=pipeline), None).token_bytes
    assert b"".join(map(token_bytes, range(258))) == bytes(range(256)) + b" \xe2" + "<é>".encode()
