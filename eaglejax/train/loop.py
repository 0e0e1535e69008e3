"""The training loop. It runs until a budget of steps or time is spent."""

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
from eaglejax.train.data.corpus import Entry, LaneShape, batches, shuffled_epochs
from eaglejax.train.evaluate import chain_acceptance
from eaglejax.train.job import Budget
from eaglejax.train.progress import budget_bar, percentages, say
from eaglejax.train.step import TrainState, lr_schedule, train_step

EVALUATIONS = 5  # in a run, evenly spaced
LOSSES_KEPT = 200  # for the plot
CHECKPOINT_SECONDS = 60
MAX_SAVING_SHARE = 0.05  # of the run's time, so large checkpoints are saved less often


@dataclass(frozen=True)
class TrainSetup:
    """The inputs that stay fixed throughout training."""

    target: Target
    training: Sequence[Entry]
    held_out: Sequence[Entry]
    lane: LaneShape
    budget: Budget
    lr_scale: float

    def spent(self, progress: TrainProgress) -> float:
        return self.budget.spent(progress.steps, progress.seconds)


def train(
    setup: TrainSetup, state: TrainState, progress: TrainProgress, checkpoints: Checkpoints
) -> TrainState:
    """Train for the rest of the budget, evaluating and checkpointing. Updates `progress`."""
    losses, before, next_save = [], setup.spent(progress), progress.seconds + CHECKPOINT_SECONDS
    steps = _steps(setup, state, progress)
    with budget_bar("Training", before) as show:
        for state, loss in steps:
            spent = setup.spent(progress)
            show(spent)
            losses.append(loss)
            if int(spent * LOSSES_KEPT) > int(before * LOSSES_KEPT):
                progress.losses.append((progress.steps, loss))
            evaluating = int(spent * EVALUATIONS) > int(before * EVALUATIONS)
            if evaluating or progress.seconds >= next_save:
                note = f"step {progress.steps:,} ({spent:.0%}): loss {fmean(losses):.3f}"
                if evaluating:
                    note += f", held-out drafts {_evaluate(setup, state, progress)}"
                started = time.monotonic()
                checkpoints.save(state, progress)
                pause = max(CHECKPOINT_SECONDS, (time.monotonic() - started) / MAX_SAVING_SHARE)
                losses, next_save = [], progress.seconds + pause
                say(note)
            before = spent
    if progress.steps not in dict(progress.acceptance):  # resumed with a budget already spent
        _evaluate(setup, state, progress)
    return state


def _evaluate(setup: TrainSetup, state: TrainState, progress: TrainProgress) -> str:
    shares = chain_acceptance(state.head, setup.target, setup.held_out, setup.lane)
    progress.acceptance.append((progress.steps, shares))
    return percentages(shares)


def _steps(
    setup: TrainSetup, state: TrainState, progress: TrainProgress
) -> Iterator[tuple[TrainState, float]]:
    """Yield the state and loss after each step. The next step donates that state's buffers.

    Time spent in the caller counts against the budget too.
    """
    if setup.spent(progress) >= 1:
        return
    target = setup.target.without_layers()
    stream = batches(shuffled_epochs(setup.training), setup.lane, skip=progress.steps)
    first = next(stream)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
    jitted = jax.jit(train_step, donate_argnums=0, out_shardings=(shardings, None))
    step = jitted.lower(state, target, first, 0.0).compile()  # before the clock starts
    started = time.monotonic() - progress.seconds
    for batch in chain([first], stream):
        # Use the step's midpoint, so that the first and last steps have a nonzero learning rate.
        middle = setup.budget.spent(progress.steps + 0.5, progress.seconds)
        state, loss = step(state, target, batch, setup.lr_scale * lr_schedule(middle))
        if not np.isfinite(loss := float(loss)):
            raise EaglejaxError(f"the loss became {loss} at step {progress.steps}")
        progress.steps += 1
        progress.rows += int(np.sum(jax.device_get(batch.live)))
        progress.seconds = time.monotonic() - started
        yield state, loss
        if setup.spent(progress) >= 1:
            return
