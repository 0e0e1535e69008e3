"""The thread that steps an `AsyncLLM`'s engine. The event loop sends it jobs, and never blocks."""

import atexit
import math
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from eaglejax.engine.engine import Engine


class EngineThread:
    """Steps `engine` whenever it has work, and runs jobs between steps.

    An exception in a job or a step is the end of the engine, and becomes the result of `failure`.
    `notify` is a method to call after each step, job or failure. The thread holds it weakly, and
    ends once its owner is collected, so that dropping the owner frees the engine.
    """

    def __init__(self, notify: Any) -> None:
        self.engine: Engine | None = None
        self.failure: Future[BaseException] = _uncancellable()
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._notify = weakref.WeakMethod(notify)
        weakref.finalize(notify.__self__, self._jobs.put, None)
        self._work_began = math.inf
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def seconds_in_step(self) -> float:
        """How long the present step or job has taken. Either can hang on a stuck device."""
        return max(time.monotonic() - self._work_began, 0)

    def post(self, job: Callable[[], Any], *, may_be_slow: bool = False) -> Future:
        """Run a job between two steps. One that `may_be_slow` is left out of `seconds_in_step`."""
        result = _uncancellable()

        def run() -> None:
            if may_be_slow:
                self._work_began = math.inf
            result.set_result(job())

        self._jobs.put(run)
        return result

    def stop(self, seconds: float | None) -> bool:
        """End the thread, and return whether it ended in time. Nothing can interrupt a compile."""
        self._jobs.put(None)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def stop_at_exit(self) -> None:
        """Make the interpreter wait for the present step: killing it inside XLA would abort."""
        own = weakref.ref(self)
        atexit.register(lambda: (thread := own()) and thread.stop(None))

    def _run(self) -> None:
        try:
            while self._do_jobs():
                if self.engine is not None and self.engine.busy:
                    self._timed(self.engine.step)
        except BaseException as error:
            self.failure.set_result(error)
            self._tell_owner()

    def _do_jobs(self) -> bool:
        """Run only the jobs already here, so that a flood stalls no step. If idle, wait for one."""
        idle = self.engine is None or not self.engine.busy
        for _ in range(max(self._jobs.qsize(), idle)):
            if (job := self._jobs.get()) is None:
                return False
            self._timed(job)
        return True

    def _timed(self, work: Callable[[], object]) -> None:
        self._work_began = time.monotonic()
        work()
        self._work_began = math.inf
        self._tell_owner()

    def _tell_owner(self) -> None:
        if notify := self._notify():
            notify()


def _uncancellable() -> Future:
    """Make a future that a waiter's cancellation does not reach."""
    future: Future = Future()
    future.set_running_or_notify_cancel()
    return future
