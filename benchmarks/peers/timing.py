"""The timing loop, which gives each prompt to every decoder in turn."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from eaglejax.progress import progress_bar

MAX_TOKENS = 128
REST_SECONDS = 0.03  # a decoder's threads poll for a few milliseconds before they sleep


@dataclass(frozen=True)
class Answer:
    """A decoder's tokens, timed in its own process so that sending them here is not counted."""

    tokens: list[int]
    seconds: float  # prefill included
    first_token: float


@dataclass(frozen=True)
class Variant:
    """One decoder in the benchmark, and one row of its tables."""

    group: str  # one engine at one precision
    mode: str = "plain"

    def __str__(self) -> str:
        return f"{self.group}, {self.mode}"


@dataclass(frozen=True)
class PromptResult:
    """Every decoder's answer to one prompt."""

    prompt_set: str
    prompt: list[int]
    answers: dict[Variant, Answer]


Decoders = Mapping[Variant, Callable[[list[int]], Answer]]


def time_prompts(
    decoders: Decoders, prompts: Sequence[tuple[str, list[int]]]
) -> list[PromptResult]:
    """Time every decoder on every prompt, in shuffled order so that drift hits all alike."""
    results, rng = [], random.Random(0)
    with progress_bar() as bar:
        for name, prompt in bar.track([prompts[0], *prompts], description="Prompts"):
            answers = dict.fromkeys(decoders)  # in the tables' order, not the shuffled one
            for variant in rng.sample(list(decoders), len(decoders)):
                time.sleep(REST_SECONDS)
                answers[variant] = decoders[variant](prompt)
            results.append(PromptResult(name, prompt, answers))
    _warm_up, *results = results
    return results
