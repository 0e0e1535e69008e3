"""Writing the corpus, with one script in each row of a recorder.

Scripts are numbered, and all that is random in one comes from its number. So a conversation is
the same whichever run writes it, in whichever row.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, repeat
from random import Random
from typing import NamedTuple

from eaglejax.models.target import Target
from eaglejax.tokenizer.tokenizer import Tokenizer
from eaglejax.train.data.conversations import ConversationGenerator, Script
from eaglejax.train.data.corpus import Conversation, Corpus
from eaglejax.train.data.dataset import Example
from eaglejax.train.data.recorder import Recorder
from eaglejax.train.job import Budget

ROWS = 64
# A crash loses one shard at most, besides the conversations under way.
SHARD_SIZE = 64
SHARD_SECONDS = 20


class Part(NamedTuple):
    number: int
    write_script: Callable[[Random], Script]


def fill_corpus(
    corpus: Corpus,
    target: Target,
    layers: tuple[int, ...],
    playwright: ConversationGenerator,
    examples: Iterable[Example] | None,
    budget: Budget,
) -> Iterator[None]:
    """Add shards, yielding after each, until the examples or the budget of all runs is spent."""
    if _is_full(corpus, budget):
        return
    writers = (
        repeat(playwright.improvise)
        if examples is None
        else (partial(playwright.follow, example) for example in examples)
    )
    done = {entry.number for entry in corpus.entries}
    parts = (part for part in map(Part, count(), writers) if part.number not in done)
    recorder = Recorder(target, layers, ROWS, playwright.max_length)
    shard, started = [], time.monotonic()
    for conversation in conversations(recorder, playwright.tokenizer, parts):
        shard.append(conversation)
        if len(shard) == SHARD_SIZE or time.monotonic() - started >= SHARD_SECONDS:
            previous, started = started, time.monotonic()
            corpus.append(shard, started - previous)
            shard = []
            yield
            if _is_full(corpus, budget):
                return
    if shard:
        corpus.append(shard, time.monotonic() - started)
        yield


def conversations(
    recorder: Recorder, tokenizer: Tokenizer, parts: Iterator[Part]
) -> Iterator[Conversation]:
    """In the order in which they end."""
    players = {row: _play(recorder, row, tokenizer, parts) for row in range(len(recorder.features))}
    while True:
        for row, player in list(players.items()):
            for ended in player:
                if ended is None:
                    break
                yield ended
            else:
                del players[row]
        if not players:
            return
        recorder.step()


def _is_full(corpus: Corpus, budget: Budget) -> bool:
    """Time never stops a corpus short of a shard's worth: the first to end are the shortest."""
    if corpus.seconds >= budget.seconds and len(corpus.entries) >= SHARD_SIZE:
        return True
    return corpus.tokens >= budget.amount and corpus.first(budget.amount) is not None


def _play(
    recorder: Recorder, row: int, tokenizer: Tokenizer, parts: Iterator[Part]
) -> Iterator[Conversation | None]:
    """One row's life. It yields each conversation that ends, and None to wait for a step."""

    def text() -> str:
        return tokenizer.decode(recorder.written(row))

    for number, write_script in parts:
        random = Random(number)
        script, cue = write_script(random), None
        with suppress(StopIteration):  # the script's end
            cue = next(script)
            while True:
                recorder.start(row, number, cue, random)
                while not (recorder.is_finished(row) or (cue.until and cue.until in text())):
                    yield None
                cue = script.send(text())
        yield recorder.conversation(row) if cue else Conversation.passed_over(number)
