"""Generating the corpus, with one conversation at a time in each slot of a `Recorder`.

Conversations are numbered, and each one's number seeds all its randomness. So a conversation comes
out the same whichever run generates it, in whichever slot.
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
from eaglejax.train.data.conversations import ConversationGenerator, TurnRequests
from eaglejax.train.data.corpus import Conversation, Corpus
from eaglejax.train.data.dataset import Example
from eaglejax.train.data.recorder import Recorder
from eaglejax.train.job import Budget

ROWS = 64  # conversations generated at once
# A crash loses one shard at most, besides the conversations under way.
SHARD_SIZE = 64
SHARD_SECONDS = 20


class Task(NamedTuple):
    """A conversation to generate: its number, and a function that starts its requests."""

    number: int
    make_requests: Callable[[Random], TurnRequests]


def fill_corpus(
    corpus: Corpus,
    target: Target,
    layers: tuple[int, ...],
    generator: ConversationGenerator,
    examples: Iterable[Example] | None,
    budget: Budget,
) -> Iterator[None]:
    """Add shards, yielding after each, until the examples or the budget (over all runs) run out."""
    if _is_full(corpus, budget):
        return
    factories = (
        repeat(generator.self_chat)
        if examples is None
        else (partial(generator.from_example, example) for example in examples)
    )
    done = {entry.number for entry in corpus.entries}
    tasks = (task for task in map(Task, count(), factories) if task.number not in done)
    recorder = Recorder(target, layers, ROWS, generator.max_length)
    shard, started = [], time.monotonic()
    for conversation in conversations(recorder, generator.tokenizer, tasks):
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
    recorder: Recorder, tokenizer: Tokenizer, tasks: Iterator[Task]
) -> Iterator[Conversation]:
    """Step the recorder until the tasks run out, yielding conversations as they finish."""
    workers = {
        slot: _run_slot(recorder, slot, tokenizer, tasks) for slot in range(len(recorder.features))
    }
    while True:
        for slot, worker in list(workers.items()):
            for ended in worker:
                if ended is None:
                    break
                yield ended
            else:
                del workers[slot]
        if not workers:
            return
        recorder.step()


def _is_full(corpus: Corpus, budget: Budget) -> bool:
    """Return whether the corpus's budget is spent.

    A time limit waits for one full shard, since the first conversations to finish are the shortest.
    """
    if corpus.seconds >= budget.seconds and len(corpus.entries) >= SHARD_SIZE:
        return True
    return corpus.tokens >= budget.amount and corpus.first(budget.amount) is not None


def _run_slot(
    recorder: Recorder, slot: int, tokenizer: Tokenizer, tasks: Iterator[Task]
) -> Iterator[Conversation | None]:
    """Run tasks in one slot. Yield each finished conversation, or None to wait for a step."""

    def text() -> str:
        return tokenizer.decode(recorder.written(slot))

    for number, make_requests in tasks:
        random = Random(number)
        requests, request = make_requests(random), None
        with suppress(StopIteration):  # the conversation has ended
            request = next(requests)
            while True:
                recorder.start(slot, number, request, random)
                while not (
                    recorder.is_finished(slot) or (request.until and request.until in text())
                ):
                    yield None
                request = requests.send(text())
        yield recorder.conversation(slot) if request else Conversation.passed_over(number)
