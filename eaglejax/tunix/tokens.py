"""Tokenising, padding and scoring as tunix does: prompts are left-padded, answers right-padded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int32

from eaglejax.checkpoint.weights import on_host
from eaglejax.decode.score import score
from eaglejax.mesh import DATA, axis_size, mesh_of
from eaglejax.models.target import Target

# Tunix's trainer masks every token that equals the pad id. A tokenizer's own pad id may end a
# chat turn or be sampled, but -1 never occurs. As an index it reads the last row, so makes no NaN.
PAD = -1

Row = Sequence[int] | Int32[np.ndarray, "tokens"]


def encoded(tokenizer: Any, prompt: str) -> list[int]:
    """Tokenise as tunix's sampler does: exactly one BOS comes first, unless its id is 0."""
    start = [bos] if (bos := tokenizer.bos_id()) else []
    return tokenizer.dedup_bos_ids(start + tokenizer.encode(prompt))


def padded(rows: Sequence[Row], width: int, left: bool = False) -> Int32[np.ndarray, "rows width"]:
    table = np.full((len(rows), width), PAD, np.int32)
    for line, row in zip(table, rows, strict=True):
        start = width - len(row) if left else 0
        line[start : start + len(row)] = row
    return table


def trained_logprobs(
    target: Target,
    prompts: Int32[np.ndarray, "rows prompt"],
    answers: Int32[np.ndarray, "rows answer"],
    temperature: float,
) -> Float[np.ndarray, "rows answer"]:
    """Return answers' logprobs as the trainer does: after temperature, with no top-k or top-p.

    Padding gets 0.
    """
    tokens = np.concatenate([prompts, answers], axis=1)
    is_token = tokens != PAD
    sequences = padded([row[row != PAD] for row in tokens], tokens.shape[1])
    lengths = is_token.sum(1, dtype=np.int32)
    # Score one sequence per replica at a time: a whole batch's attention weights would not fit.
    replicas = axis_size(mesh_of(target), DATA)
    groups = np.resize(np.arange(len(sequences)), (-(-len(sequences) // replicas), replicas))
    scores = [score(target, sequences[rows], lengths[rows], temperature) for rows in groups]
    flat_scores = np.concatenate([on_host(each) for each in scores])[: len(sequences)]

    logprobs = np.zeros(tokens.shape, np.float32)
    logprobs[is_token] = flat_scores[sequences != PAD]
    return logprobs[:, prompts.shape[1] :]
