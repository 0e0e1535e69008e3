"""Greedy decoding with prompt lookup, around llama.cpp's forward pass."""

import time
from collections.abc import Callable

from benchmarks.peers.timing import MAX_TOKENS, Answer

LONGEST_MATCH = 4

# Given tokens, their first position and a count: the best token after each of the last `count`.
Choices = Callable[[list[int], int, int], list[int]]


def decode(
    choices: Choices, prompt: list[int], stop: list[int], draft: Callable[[list[int]], list[int]]
) -> Answer:
    started = time.perf_counter()
    tokens = [*prompt, *choices(prompt, 0, 1)]
    first_token, end = time.perf_counter() - started, len(prompt) + MAX_TOKENS
    while len(tokens) < end and tokens[-1] not in stop:
        candidates = draft(tokens)[: end - len(tokens) - 1]
        chosen = choices([tokens[-1], *candidates], len(tokens) - 1, 1 + len(candidates))
        for token, drafted in zip(chosen, [*candidates, None], strict=True):
            tokens.append(token)
            if token != drafted or token in stop:
                break
    return Answer(tokens[len(prompt) :], time.perf_counter() - started, first_token)


def look_up(tokens: list[int], drafts: int, shortest: int) -> list[int]:
    """Draft what followed the latest earlier occurrence of the longest repeated suffix."""
    text = "".join(map(chr, tokens))  # for the speed of `rfind`
    for size in range(max(LONGEST_MATCH, shortest), shortest - 1, -1):
        if (start := text.rfind(text[-size:], 0, -1)) >= 0:
            return tokens[start + size : start + size + drafts]
    return []
