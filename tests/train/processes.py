"""Runs of `eaglejax train`, each in a process of its own: `python -m tests.train.processes RUNS`.

They are forked from this one before JAX starts, which saves importing everything each time.
"""

import json
import os
import signal
import sys
from functools import partial
from itertools import count

import jax
import orbax.checkpoint as ocp

from eaglejax.cli import main
from eaglejax.train import evaluate, job
from eaglejax.train.data import generate

# Each moment is a call to one of these, counted from 1.
MOMENTS = {
    "writing a shard": (os, "fsync", 2),
    "writing a checkpoint": (ocp.StandardCheckpointHandler, "finalize", 3),
    "publishing": (os, "fsync", 7),
}


def kill_at(owner, name, number):
    original, calls = getattr(owner, name), count(1)

    def fatal(*arguments, **options):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments, **options)

    setattr(owner, name, fatal)


def train(arguments, devices=1, killed=None):
    jax.config.update("jax_num_cpu_devices", devices)
    job.HeadSizes = partial(job.HeadSizes, draft_vocab_size=32)
    generate.SHARD_SECONDS = 1e9  # so that the moments fall in the same places on any machine
    evaluate.acceptance_length = lambda *_: 0.0  # slow to compile, and no part of the head
    if killed:
        kill_at(*MOMENTS[killed])
    return main.run(arguments)


if __name__ == "__main__":
    import transformers

    transformers.PreTrainedTokenizerFast  # noqa: B018 - imports it
    for each in json.loads(sys.argv[1]):
        if (child := os.fork()) == 0:
            os._exit(train(**each))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(f"ended with {status}", file=sys.stderr, flush=True)
