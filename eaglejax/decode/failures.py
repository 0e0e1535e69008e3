"""Turning an id that is not a token into an error, so that it never becomes output."""

from typing import TypeVar

import numpy as np
from jaxtyping import Array, Int32

from eaglejax.decode.state import NO_TOKEN
from eaglejax.errors import AnswerError, InvalidTokenError, NonFiniteError
from eaglejax.models.config import TargetConfig

Ids = TypeVar("Ids", int, np.ndarray, Array)


def outside_vocabulary(ids: Ids, vocab_size: int) -> Ids:
    """True for each id that is not a token, NO_TOKEN included."""
    return (ids < 0) | (ids >= vocab_size)


def sampling_error(invalid_id: int, config: TargetConfig, whose: str) -> AnswerError:
    """The error for an id that a round returned in place of a token."""
    if invalid_id == NO_TOKEN:
        return NonFiniteError.in_dtype(config.dtype, whose)
    return InvalidTokenError.of(invalid_id, config.vocab_size, whose)


def check_sampled(ids: Int32[np.ndarray, "tokens"], config: TargetConfig, whose: str) -> None:
    """Raises the error for the first id that is not a token."""
    if (invalid := ids[outside_vocabulary(ids, config.vocab_size)]).size:
        raise sampling_error(int(invalid[0]), config, whose)
