"""The one thread that touches the engine. The event loop sends it jobs, and never waits for it."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from eaglejax.engine.engine import Engine


class Worker:
    """An exception in a job or a step is the end of the engine, and goes to `failure`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[BaseException] = self._loop.create_future()
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._engine: Engine | None = None
        self._after_step: Callable[[], object] = lambda: None
        self._step_began = math.inf
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def seconds_in_step(self) -> float:
        return max(time.monotonic() - self._step_began, 0)

    def drive(self, engine: Engine, after_step: Callable[[], object]) -> None:
        """From now on, step this engine whenever it has work."""
        self._after_step, self._engine = after_step, engine

    def post(self, job: Callable[[], object]) -> None:
        """Run this between two steps."""
        self._jobs.put(job)

    async def ask(self, job: Callable[[], Any]) -> Any:
        """The same, for its result."""
        answer = self._loop.create_future()
        self.post(lambda: self.tell_loop(_resolve, answer, job()))
        return await answer

    def tell_loop(self, callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
            self._loop.call_soon_threadsafe(callback, *arguments)

    async def stop(self, seconds: float) -> bool:
        """Whether the thread ended in time. Nothing can interrupt a compile or a hung device."""
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join, seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while self._do_jobs():
                if self._engine is not None and self._engine.busy:
                    self._watched(self._engine.step)
                    self._after_step()
        except BaseException as error:
            self.tell_loop(_resolve, self.failure, error)

    def _do_jobs(self) -> bool:
        """Only those already here, so that a flood stalls no step; if idle, wait for one."""
        idle = self._engine is None or not self._engine.busy
        for _ in range(max(self._jobs.qsize(), idle)):
            if (job := self._jobs.get()) is None:
                return False
            self._watched(job)
        return True

    def _watched(self, work: Callable[[], object]) -> None:
        """A job can wait on a hung device, as a step can. Loading and warm-up may take any time."""
        self._step_began = math.inf if self._engine is None else time.monotonic()
        work()
        self._step_began = math.inf


def _resolve(future: asyncio.Future, result: object) -> None:
    if not future.done():
        future.set_result(result)
