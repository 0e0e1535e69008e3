"""The timing loop of `peers.py`."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from eaglejax.progress import progress_bar

MAX_TOKENS = 128
REST_SECONDS = 0.03  # a decoder's threads poll for a few milliseconds before they sleep


@dataclass(frozen=True)
class Answer:
    """Timed by the decoder's own process, so that passing it between processes costs nothing."""

    tokens: list[int]
    seconds: float  # prompt processing included
    first_token: float


@dataclass(frozen=True)
class Variant:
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
    decoders: Decoders,
    prompts: Sequence[tuple[str, list[int]]],
    sleep: Callable[[float], object] = time.sleep,
) -> list[PromptResult]:
    """The order changes with each prompt, so that a drift in the machine's speed hits all alike."""
    results, rng = [], random.Random(0)
    with progress_bar() as bar:
        for name, prompt in bar.track([prompts[0], *prompts], description="Prompts"):
            answers = {}
            for variant in rng.sample(list(decoders), len(decoders)):
                sleep(REST_SECONDS)
                answers[variant] = decoders[variant](prompt)
            results.append(
                PromptResult(name, prompt, {variant: answers[variant] for variant in decoders})
            )
    _warm_up, *results = results
    return results
