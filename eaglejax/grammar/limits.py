"""Limits on one grammar's size, time and memory. Times are CPU time, so load fails no grammar."""

import os
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from eaglejax.grammar.messages import Failure

MAX_CHARACTERS = 2**20
MAX_CHOICES = 10_000
MAX_NESTING = 100  # objects and arrays in a schema's text
COMPILE_SECONDS = 2.0
QUICK_COMPILE_SECONDS = 0.1  # a server tries this first, so that slow ones have their own queue
TOKEN_SECONDS = 0.25  # for one mask, which usually takes well under a millisecond
ANSWER_SECONDS, MEAN_TOKEN_SECONDS = 2.0, 0.05  # for all of an output's masks: base, per token
STACK_BYTES = 8 * 2**20
MEMORY_BYTES = 512 * 2**20
NICENESS = 10  # on a CPU, the model needs the same cores

# The kernel ends a process whose time is up, with a signal that tells which limit it was.
_COMPILE_TIMER, _TOKEN_TIMER = signal.ITIMER_PROF, signal.ITIMER_VIRTUAL
COMPILES_SLOWLY = f"it takes more than {COMPILE_SECONDS:g} seconds to compile"
_CAUSES: dict[int, str] = {
    signal.SIGPROF: COMPILES_SLOWLY,
    signal.SIGVTALRM: f"it takes more than {TOKEN_SECONDS:g} seconds to find the next tokens",
    signal.SIGSEGV: f"its rules or $refs nest too deeply for a stack of {STACK_BYTES >> 20} MiB",
    signal.SIGABRT: f"it needs more than {MEMORY_BYTES >> 20} MiB of memory",
}


def confine_this_process() -> None:
    """Lower this process's priority, and limit its stack and memory."""
    os.nice(NICENESS)
    for number in _CAUSES:  # ignored or blocked signals are inherited
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _CAUSES)
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_STACK: STACK_BYTES,
        resource.RLIMIT_AS: psutil.Process().memory_info().vms + MEMORY_BYTES,
    }
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard), hard))


@contextmanager
def time_limit(compile_seconds: float | None = None) -> Iterator[None]:
    """Kill this process if the block overruns its CPU time: `compile_seconds`, or a token's."""
    timer = _COMPILE_TIMER if compile_seconds else _TOKEN_TIMER
    signal.setitimer(timer, compile_seconds or TOKEN_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(timer, 0)


def cause_of_death(wait_status: int) -> Failure:
    code = os.waitstatus_to_exitcode(wait_status)
    cause = _CAUSES.get(-code, f"its process ended with status {code}")
    return Failure(cause, from_outside=code == -signal.SIGKILL)
