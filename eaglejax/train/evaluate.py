"""Measuring a head's acceptance on held-out conversations."""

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
MAX_HELD_OUT = 96
CHAIN_LENGTH = 3

DEPTH, WIDTH, NODES = 4, 3, 6  # the draft tree with which acceptance length is measured
DECODED_PROMPTS = 32
DECODED_TOKENS = 128

_count_accepted = jax.jit(count_accepted, static_argnames="steps")


@dataclass(frozen=True)
class Evaluation:
    """The held-out results that the model card reports."""

    conversations: int
    coverage: float  # the fraction of answer tokens that are in the draft vocabulary
    acceptance: list[float]  # see `chain_acceptance`
    acceptance_length: float


def evaluate_head(
    head: TrainableHead, target: Target, entries: Sequence[Entry], lane: LaneShape
) -> Evaluation:
    answers = np.concatenate([entry.answer() for entry in entries])
    return Evaluation(
        conversations=len(entries),
        coverage=float(np.isin(answers, head.target_ids).mean()),
        acceptance=chain_acceptance(head, target, entries, lane),
        acceptance_length=acceptance_length(head, target, entries),
    )


def hold_out(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Split entries into training and held-out sets. None changes sides as the corpus grows."""
    answered = [entry for entry in entries if draft_rows(entry.length, entry.prompt_length)]
    if len(answered) < 2:
        raise EaglejaxError(
            "fewer than two answers to train on: check the corpus's budget, --max-length and "
            "the chat template"
        )
    regular = [entry for entry in answered if entry.number % HELD_OUT_EVERY == 0]
    held_out = regular[: min(MAX_HELD_OUT, len(answered) - 1)] or answered[:1]
    return [entry for entry in answered if entry not in held_out], held_out


def chain_acceptance(
    head: TrainableHead, target: Target, entries: Sequence[Entry], lane: LaneShape
) -> list[float]:
    """Return, for each depth, the fraction of draft chains that match the answer that far.

    This uses the stored hidden states, so the target does not run.
    """
    steps = _clamp_depth(CHAIN_LENGTH, head)
    counts = [_count_accepted(head, target, batch, steps) for batch in batches(entries, lane)]
    accepted, tried = np.sum(counts, axis=0)
    return (accepted / np.maximum(tried, 1)).tolist()


def acceptance_length(head: TrainableHead, target: Target, entries: Sequence[Entry]) -> float:
    """Measure the mean acceptance length by decoding the entries' prompts greedily."""
    prompts = [entry.read().tokens[: entry.prompt_length] for entry in entries[-DECODED_PROMPTS:]]
    lengths = np.array([len(prompt) for prompt in prompts])
    depth = _clamp_depth(DEPTH, head)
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
    # Each answer's first token comes from prefill, not from a round.
    return float((out.lengths - 1).sum() / max(int(out.rounds.sum()), 1))


def _clamp_depth(depth: int, head: TrainableHead) -> int:
    return min(depth, trainable_drafter(head).loss.longest or depth)
