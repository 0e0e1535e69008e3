"""How well a head drafts conversations that it was not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from eaglejax.decode.generate import generate
from eaglejax.draft.registry import TrainableHead, trainable_drafter
from eaglejax.errors import EaglejaxError
from eaglejax.models.target import Target
from eaglejax.train.data.corpus import Entry, LaneShape, batches, draft_rows
from eaglejax.train.loss import count_accepted

HELD_OUT_EVERY = 32
MOST_HELD_OUT = 96
CHAIN = 3

DEPTH, WIDTH, NODES = 4, 3, 6
DECODED_PROMPTS = 32
DECODED_TOKENS = 128

_count_accepted = jax.jit(count_accepted, static_argnames="steps")


@dataclass(frozen=True)
class Figures:
    conversations: int
    coverage: float
    acceptance: list[float]
    tokens_a_round: float


def measure(
    head: TrainableHead, target: Target, entries: Sequence[Entry], lane: LaneShape
) -> Figures:
    answers = np.concatenate([entry.answer() for entry in entries])
    return Figures(
        conversations=len(entries),
        coverage=float(np.isin(answers, head.target_ids).mean()),
        acceptance=chain_acceptance(head, target, entries, lane),
        tokens_a_round=tokens_a_round(head, target, entries),
    )


def hold_out(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Entries to train on, and to test on. None changes sides as the corpus grows."""
    answered = [entry for entry in entries if draft_rows(entry.length, entry.prompt_length)]
    if len(answered) < 2:
        raise EaglejaxError(
            "fewer than two answers to train on: check the corpus's budget, --max-length and "
            "the chat template"
        )
    regular = [entry for entry in answered if entry.number % HELD_OUT_EVERY == 0]
    held_out = regular[: min(MOST_HELD_OUT, len(answered) - 1)] or answered[:1]
    return [entry for entry in answered if entry not in held_out], held_out


def chain_acceptance(
    head: TrainableHead, target: Target, entries: Sequence[Entry], lane: LaneShape
) -> list[float]:
    """The share of chains that match the text up to each draft. The target need not run."""
    steps = _at_most(CHAIN, head)
    counts = [_count_accepted(head, target, batch, steps) for batch in batches(entries, lane)]
    accepted, tried = np.sum(counts, axis=0)
    return (accepted / np.maximum(tried, 1)).tolist()


def tokens_a_round(head: TrainableHead, target: Target, entries: Sequence[Entry]) -> float:
    """From real greedy decoding of the entries' prompts."""
    prompts = [entry.read().tokens[: entry.prompt_length] for entry in entries[-DECODED_PROMPTS:]]
    lengths = np.array([len(prompt) for prompt in prompts])
    depth = _at_most(DEPTH, head)
    tree = {"eagle_topk": WIDTH if depth > 1 else NODES - 1, "num_draft_tokens": NODES}
    out = generate(
        target,
        head,
        np.stack([np.pad(prompt, (0, lengths.max() - len(prompt))) for prompt in prompts]),
        lengths,
        max_new_tokens=min(DECODED_TOKENS, target.config.max_positions - int(lengths.max())),
        temperature=0.0,
        speculative_config={"num_speculative_tokens": depth, **tree},
    )
    # Each first token comes from the prompt's pass, and not from a round.
    return float((out.lengths - 1).sum() / max(int(out.rounds.sum()), 1))


def _at_most(depth: int, head: TrainableHead) -> int:
    return min(depth, trainable_drafter(head).loss.longest or depth)
