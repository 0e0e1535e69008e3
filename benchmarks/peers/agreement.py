"""Measuring how far quantised models' predictions are from the unquantised model's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

# Given tokens and a count: the logits that follow each of the last `count`.
Logits = Callable[[list[int], int], np.ndarray]


@dataclass(frozen=True)
class Agreement:
    mean_kl: float  # KL(reference || model), in nats
    same_top_token: float
    tokens: int


def agreements(
    reference: Logits, models: Mapping[str, Logits], samples: Iterable[tuple[list[int], list[int]]]
) -> dict[str, Agreement]:
    """Compare logits over the answers' tokens. Each of `samples` is a prompt and its answer."""
    divergences, matches = {name: [] for name in models}, {name: [] for name in models}
    for prompt, answer in samples:
        asked = [*prompt, *answer[:-1]], len(answer)
        true = _log_softmax(reference(*asked))
        for name, model in models.items():
            own = _log_softmax(model(*asked))
            divergences[name].extend((np.exp(true) * (true - own)).sum(-1))
            matches[name].extend(true.argmax(-1) == own.argmax(-1))
    return {
        name: Agreement(np.mean(divergences[name]), np.mean(same), len(same))
        for name, same in matches.items()
    }


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
