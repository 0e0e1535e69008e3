"""Keeping Ctrl-C out of the few lines that cannot be redone.

The engine's loop: schedule, dispatch, and only then read the step before.
"""

import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

from eaglejax.config import Eager
from eaglejax.decode.arguments import check_32_bits
from eaglejax.draft.registry import AnyHead
from eaglejax.engine.grammars import Grammars
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.memory import EngineOptions
from eaglejax.engine.policy import SpeculationPolicy
from eaglejax.engine.programs import StepOutput
from eaglejax.engine.request import Request, RequestRules, seed_source
from eaglejax.engine.runner import Runner, read_results
from eaglejax.engine.schedule import SchedulerOutput
from eaglejax.engine.scheduler import Scheduler
from eaglejax.engine.weights import (
    check_replaces,
    copied_like,
    has_prepacked_weights,
    outline,
    prepack_weights,
)
from eaglejax.errors import EaglejaxError
from eaglejax.mesh import ignoring_set_mesh
from eaglejax.models.target import Target
from eaglejax.progress import progress_bar, reported
from eaglejax.utils.system import usable_cores


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C during the block takes effect at its end. Only the main thread ever gets one."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *received: caught.append(received))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


# Each compile at once adds about 0.25 GB to the peak, and keeps more than one core busy.
COMPILE_THREADS, CORES_PER_COMPILE = 4, 2


@dataclass(frozen=True)
class InFlight:
    schedule: SchedulerOutput
    report: StepOutput
    dispatched: float


class Engine:
    @ignoring_set_mesh
    def __init__(self, pair: LoadedModels, options: EngineOptions) -> None:
        check_32_bits()
        models, trees, config = pair.models, pair.trees, pair.target.config
        eager = Eager.of(options.enforce_eager, pair.config)
        capacity = options.fit(models, trees, eager)
        self.pair = pair
        self.grammars = Grammars(pair.tokenizer, config.vocab_size, config.eos_token_ids)
        self.rules = RequestRules(
            config.vocab_size,
            config.eos_token_ids,
            capacity.max_model_len,
            capacity.pool_tokens,
            pair.tokenizer,
            seeds=seed_source(options.seed),
            check_grammar=self.grammars.check,
        )
        self.scheduler = Scheduler(capacity, options.enable_prefix_caching)
        self.runner = Runner(
            models, capacity, trees[-1], options.attention_backend, eager, options.logprobs_mode
        )
        self.policy = SpeculationPolicy(trees)
        self._lock = threading.RLock()
        self._in_flight: InFlight | None = None
        self._last_arrival = self._last_return = 0.0
        self._interrupted = self._closed = False

    @property
    def busy(self) -> bool:
        return self._in_flight is not None or not self.scheduler.idle

    def check_open(self) -> None:
        if self._closed:
            raise EaglejaxError("this LLM is closed: make a new one")

    def close(self) -> None:
        """Free the pools and the weights, which nobody else may be using. Later calls fail."""
        with self._lock, uninterrupted():
            if not self._closed:
                self._closed, self._in_flight = True, None
                self.grammars.close()
                self.runner.close()
                self.pair.delete()

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            self.check_open()
            self.scheduler.waiting.extend(requests)

    def step_until(self, ready: Sized) -> None:
        """Step until `ready` holds something. Another thread's steps count too."""
        while True:
            with self._lock:
                self.check_open()
                if len(ready):
                    return
                if not self.busy:
                    raise RuntimeError("the request was lost when another call was interrupted")
                self.step()

    @ignoring_set_mesh
    def step(self) -> None:
        with self._lock:
            self.check_open()
            if self._interrupted:
                self._restart()
            # Ctrl-C can strike between any two lines, or while the state is donated.
            self._interrupted = True
            away = time.perf_counter() - self._last_return
            if self._in_flight is not None and self._in_flight.schedule.guided:
                self._complete(self._in_flight, away)  # the next masks depend on its tokens
                self._in_flight = None
            previous, self._in_flight = self._in_flight, self._dispatch()
            if previous is not None:
                self._complete(previous, away)
            elif self._in_flight is None:
                self.grammars.idle()
            self._last_return = time.perf_counter()
            self._interrupted = False

    def settle(self) -> None:
        """Step until nothing is queued, running or in flight."""
        while self.busy:
            self.step()

    def warm_up(self, threads: int = COMPILE_THREADS) -> None:
        with self._lock, progress_bar() as bar:
            self.check_open()
            if self._interrupted:
                self._restart()
            jobs = self.runner.compile_jobs()
            pool = ThreadPoolExecutor(min(max(usable_cores() // CORES_PER_COMPILE, 1), threads))
            futures = [pool.submit(job) for job in jobs]

            def state() -> str:
                return f": {sum(each.done() for each in futures)} of {len(jobs)} programs are ready"

            try:
                with reported("warming up", at_once=False, state=state):
                    for future in bar.track(futures, description="Compiling"):
                        future.result()
            finally:
                pool.shutdown(cancel_futures=True)

    @ignoring_set_mesh
    def replace_weights(self, target: Target | None = None, head: AnyHead | None = None) -> None:
        """Unfinished requests keep their text, and compute its KV again."""
        with self._lock:
            self.check_open()
            old = self.pair
            given = {k: new for k, new in {"target": target, "head": head}.items() if new}
            held = {name: outline(getattr(old, name)) for name in given}
            for name, new in given.items():
                check_replaces(held[name], new, name)
            self._interrupted = True
            self.runner.free_pools()  # the copies need their room
            dtype = old.target.config.dtype
            copies = {k: copied_like(held[k], new, dtype) for k, new in given.items()}
            for name, copy in copies.items():
                if has_prepacked_weights(getattr(old, name)):
                    prepack_weights(copy)
            with uninterrupted():
                self.pair = replace(old, **copies)
                self.runner.programs.replace_weights(self.pair.models)
                for request in self.scheduler.requests:
                    request.forget_partial_scores()
            del old, held  # the new pools need its room
            self._restart()

    def drop_prefixes(self) -> None:
        with self._lock:
            self.check_open()
            self._interrupted = True
            self._restart()

    @ignoring_set_mesh
    def _restart(self) -> None:
        """Forget all KV. Unfinished requests go back in the queue, and resume as if preempted."""
        old = self.scheduler
        scheduler = Scheduler(old.capacity, old.prefix_caching)
        # One that was moving between two queues is in both.
        scheduler.waiting.extend(dict.fromkeys(old.requests))
        self.scheduler, self._in_flight = scheduler, None
        self.grammars.prepare(())
        self.runner.reset()
        self._interrupted = False

    def _dispatch(self) -> InFlight | None:
        scheduler, began = self.scheduler, time.perf_counter()
        self.grammars.prepare(scheduler.upcoming)
        tree = self.policy.choose(len(scheduler.decoding), measurable=not scheduler.has_prompts)
        schedule = scheduler.schedule(tree)
        if not schedule.work:
            if schedule.admitted:  # each is waiting for its first mask
                self.runner.seat(schedule.admitted)
            return None
        programs = len(self.runner.programs)
        report = self.runner.dispatch(schedule)
        if len(self.runner.programs) > programs:
            self._last_arrival = float("inf")  # compiling spoilt the timing of the step in flight
        return InFlight(schedule, report, began)

    def _complete(self, step: InFlight, away: float) -> None:
        """`away` is the time that the caller kept since this step was dispatched."""
        results = read_results(step.schedule, step.report)
        arrived = time.perf_counter()
        seconds = arrived - max(step.dispatched, self._last_arrival)
        self._last_arrival = arrived

        emitted = [len(result.emitted) for result in results]
        batch = len(emitted) - emitted.count(0)  # some may have ended before their round ran
        if step.schedule.only_decodes and seconds > 2 * away and 2 * batch > len(emitted):
            self.policy.observe(step.schedule.shape, batch, sum(emitted), seconds)
        with uninterrupted():  # `_restart` rebuilds everything but the requests
            self.scheduler.complete(step.schedule, results)
