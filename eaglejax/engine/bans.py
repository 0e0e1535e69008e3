"""Turning a request's `allowed_token_ids` and `bad_words` into what the device applies."""

from collections.abc import Sequence

import numpy as np

from eaglejax.engine.params import MAX_BAD_WORD_TOKENS, SamplingParams
from eaglejax.engine.scheduler_output import RequestBans
from eaglejax.errors import EaglejaxError, check_token_ids, error_context
from eaglejax.tokenizer.tokenizer import Tokenizer


def read_bans(
    params: SamplingParams, vocab_size: int, tokenizer: Tokenizer | None
) -> RequestBans | None:
    """Check and tokenise a request's bans. Return None if it has none."""
    if params.allowed_token_ids is None and not params.bad_words:
        return None
    allowed = np.full(vocab_size, params.allowed_token_ids is None)
    if params.allowed_token_ids is not None:
        check_token_ids(params.allowed_token_ids, vocab_size, "allowed_token_ids")
        allowed[list(params.allowed_token_ids)] = True
    words = _spellings(params.bad_words, tokenizer) if params.bad_words else []
    tokens = [token for word in words for token in word]
    check_token_ids(tokens, vocab_size, "bad_words")
    if len(tokens) > MAX_BAD_WORD_TOKENS:
        raise EaglejaxError(
            f"bad_words may have at most {MAX_BAD_WORD_TOKENS} tokens, counting each word with "
            f"and without a leading space, but these have {len(tokens)}"
        )
    allowed[[word[0] for word in words if len(word) == 1]] = False
    if not allowed.any():
        raise EaglejaxError("bad_words bans every token that is allowed")
    distances = [distance for word in words for distance in reversed(range(len(word)))]
    return RequestBans(np.packbits(allowed, bitorder="little").tobytes(), tokens, distances)


def _spellings(words: Sequence[str], tokenizer: Tokenizer | None) -> list[tuple[int, ...]]:
    """Return each word's tokens at the start of a text, and after a space."""
    if tokenizer is None:
        raise EaglejaxError("bad_words needs a tokenizer, and this model has none")
    texts = (space + (word.lstrip() or word) for word in words for space in ("", " "))
    with error_context("bad_words"):
        spellings = [tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
    return list(filter(None, dict.fromkeys(spellings)))
