"""Training to a budget: the learning rate follows the share of it that is spent."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import jax
import numpy as np

from eaglejax.errors import EaglejaxError
from eaglejax.models.target import Target
from eaglejax.train.checkpoints import Checkpoints, TrainProgress
from eaglejax.train.data.corpus import Entry, LaneShape, batches, shuffled_for_ever
from eaglejax.train.evaluate import chain_acceptance
from eaglejax.train.job import Budget
from eaglejax.train.progress import percentages, say, share_bar
from eaglejax.train.step import TrainState, learn, rate_at

EVALUATIONS = 5
LOSSES_KEPT = 200
CHECKPOINT_SECONDS = 60
SAVING_SHARE = 0.05  # of the time, at most: large checkpoints come less often


@dataclass(frozen=True)
class TrainSetup:
    target: Target
    training: Sequence[Entry]
    held_out: Sequence[Entry]
    lane: LaneShape
    budget: Budget
    peak_rate: float

    def spent(self, effort: TrainProgress) -> float:
        return self.budget.spent(effort.steps, effort.seconds)


def train(
    course: TrainSetup, learner: TrainState, effort: TrainProgress, checkpoints: Checkpoints
) -> TrainState:
    """Spend the rest of the budget, keeping `effort` up to date."""
    losses, before, due = [], course.spent(effort), effort.seconds + CHECKPOINT_SECONDS
    steps = _steps(course, learner, effort)
    with share_bar("Training", before) as show:
        for learner, loss in steps:
            spent = course.spent(effort)
            show(spent)
            losses.append(loss)
            if int(spent * LOSSES_KEPT) > int(before * LOSSES_KEPT):
                effort.losses.append((effort.steps, loss))
            evaluating = int(spent * EVALUATIONS) > int(before * EVALUATIONS)
            if evaluating or effort.seconds >= due:
                note = f"step {effort.steps:,} ({spent:.0%}): loss {fmean(losses):.3f}"
                if evaluating:
                    note += f", held-out drafts {_evaluate(course, learner, effort)}"
                started = time.monotonic()
                checkpoints.save(learner, effort)
                pause = max(CHECKPOINT_SECONDS, (time.monotonic() - started) / SAVING_SHARE)
                losses, due = [], effort.seconds + pause
                say(note)
            before = spent
    if effort.steps not in dict(effort.acceptance):  # a smaller budget found its work done
        _evaluate(course, learner, effort)
    return learner


def _evaluate(course: TrainSetup, learner: TrainState, effort: TrainProgress) -> str:
    shares = chain_acceptance(learner.head, course.target, course.held_out, course.lane)
    effort.acceptance.append((effort.steps, shares))
    return percentages(shares)


def _steps(
    course: TrainSetup, learner: TrainState, effort: TrainProgress
) -> Iterator[tuple[TrainState, float]]:
    """Each step consumes the learner before it. Time that the caller takes counts too."""
    if course.spent(effort) >= 1:
        return
    target = course.target.without_layers()
    stream = batches(shuffled_for_ever(course.training), course.lane, skip=effort.steps)
    first = next(stream)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, learner)
    jitted = jax.jit(learn, donate_argnums=0, out_shardings=(shardings, None))
    step = jitted.lower(learner, target, first, 0.0).compile()  # before the clock starts
    origin = time.monotonic() - effort.seconds
    for batch in chain([first], stream):
        # The middle of the step, so that even the first and the last one count.
        middle = course.budget.spent(effort.steps + 0.5, effort.seconds)
        learner, loss = step(learner, target, batch, course.peak_rate * rate_at(middle))
        if not np.isfinite(loss := float(loss)):
            raise EaglejaxError(f"the loss became {loss} at step {effort.steps}")
        effort.steps += 1
        effort.rows += int(np.sum(jax.device_get(batch.live)))
        effort.seconds = time.monotonic() - origin
        yield learner, loss
        if course.spent(effort) >= 1:
            return
