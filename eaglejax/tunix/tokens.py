"""Rows of tokens as tunix lays them out: prompts padded on the left, and answers on the right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int32

from eaglejax.checkpoint.weights import on_host
from eaglejax.decode.score import score
from eaglejax.mesh import DATA, axis_size, mesh_of
from eaglejax.models.target import Target

# Tunix's trainer masks every token that equals the pad id. A tokenizer's own may end each turn of
# a chat, or be sampled; this one is in no text. As an index it is the last row, so it makes no NaN.
PAD = -1

Row = Sequence[int] | Int32[np.ndarray, "tokens"]


def encoded(tokenizer: Any, prompt: str) -> list[int]:
    """As tunix's sampler does it: one BOS comes first, unless its id is 0."""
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
    """As the trainer rates answers: after temperature, with no token cut. 0 in the padding."""
    tokens = np.concatenate([prompts, answers], axis=1)
    is_text = tokens != PAD
    texts = padded([row[row != PAD] for row in tokens], tokens.shape[1])
    lengths = is_text.sum(1, dtype=np.int32)
    # A row for each replica at a time: attention's weights for a whole rollout would not fit.
    together = axis_size(mesh_of(target), DATA)
    groups = np.resize(np.arange(len(texts)), (-(-len(texts) // together), together))
    scores = [score(target, texts[rows], lengths[rows], temperature) for rows in groups]
    rated = np.concatenate([on_host(each) for each in scores])[: len(texts)]

    logprobs = np.zeros(tokens.shape, np.float32)
    logprobs[is_text] = rated[texts != PAD]
    return logprobs[:, prompts.shape[1] :]
