"""The engine's loop: schedule a step, dispatch it, and only then read the step before.

So the host plans and detokenises while the device computes.
"""

import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from eaglejax.config import Eager
from eaglejax.decode.arguments import check_32_bits
from eaglejax.draft.registry import AnyHead
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.buffers import StepOutput
from eaglejax.engine.grammars import Grammars, constrain_trees
from eaglejax.engine.loading import LoadedModels, load_models
from eaglejax.engine.memory import Capacity, fit_capacity
from eaglejax.engine.policy import SpeculationPolicy
from eaglejax.engine.request import Request, RequestRules, seed_source
from eaglejax.engine.runner import Constrain, Runner, StepResults
from eaglejax.engine.scheduler import Scheduler
from eaglejax.engine.scheduler_output import SchedulerOutput
from eaglejax.engine.weights import (
    check_replaces,
    deleted_on_failure,
)
from eaglejax.errors import EaglejaxError
from eaglejax.mesh import without_mesh
from eaglejax.models.target import Target
from eaglejax.progress import progress_bar, reported
from eaglejax.utils.system import usable_cores

# Each compile at once adds about 0.25 GB to the peak, and keeps more than one core busy.
COMPILE_THREADS, CORES_PER_COMPILE = 4, 2


@dataclass(frozen=True)
class InFlight:
    """A step that has been dispatched, and not yet read."""

    step: SchedulerOutput
    output: StepOutput
    dispatched: float


class EngineStats(NamedTuple):
    """An engine's load at one moment."""

    running: int
    waiting: int
    kv_cache_usage: float  # of the fullest page table. Cached pages that no request holds are free
    kv_cache_tokens: int  # the slots of the full table that requests hold
    programs: int  # compiled or loaded so far
    most_drafts: int  # in one tree


class Engine:
    """Runs requests on loaded models. `LLM` and `AsyncLLM` are its two front ends.

    Any thread may call its methods: they take turns under one lock.
    """

    def __init__(self, loaded: LoadedModels, args: EngineArgs) -> None:
        check_32_bits()
        config, self.loaded = loaded.target.config, loaded
        self.model_name = str(args.model)
        self.grammars = Grammars(loaded.tokenizer, config.vocab_size, config.eos_token_ids)
        with without_mesh():
            models, trees = loaded.models, loaded.trees
            eager = Eager.of(args.enforce_eager, loaded.config)
            capacity = fit_capacity(args, models, trees, eager)
            self.runner = Runner(
                models, capacity, trees[-1], args.attention_backend, eager, args.logprobs_mode
            )
        self.rules = RequestRules(
            config.vocab_size,
            config.eos_token_ids,
            capacity.max_model_len,
            capacity.pool_tokens,
            loaded.tokenizer,
            seeds=seed_source(args.seed),
            check_grammar=self.grammars.check,
        )
        self.scheduler = Scheduler(capacity, args.enable_prefix_caching)
        self.policy = SpeculationPolicy(trees)
        self._lock = threading.RLock()
        self._in_flight: InFlight | None = None
        self._last_arrival = self._last_return = 0.0
        self._interrupted = self._closed = False

    @classmethod
    def from_args(cls, args: EngineArgs) -> "Engine":
        """Load the models that `args` names, and make an engine that owns them."""
        loaded = load_models(args)
        with deleted_on_failure((loaded.target, loaded.head)):
            return cls(loaded, args)

    @property
    def capacity(self) -> Capacity:
        return self.scheduler.capacity

    def stats(self) -> EngineStats:
        """Report the load. This takes no lock, so it never waits for a step."""
        scheduler = self.scheduler
        used, tables = scheduler.kv_manager.used_pages, scheduler.kv_manager.sizes.tables
        return EngineStats(
            running=len(scheduler.running),
            waiting=scheduler.queued,
            kv_cache_usage=max(n / pages for n, (_, pages) in zip(used, tables, strict=True)),
            kv_cache_tokens=used[0] * scheduler.capacity.page_size,
            programs=len(self.runner.programs),
            most_drafts=self.runner.settings.largest.size - 1,
        )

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
                self.loaded.delete()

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

    def step(self) -> None:
        """Dispatch the next step, and hand the results of the one before to their requests."""
        with self._lock, without_mesh():
            self.check_open()
            if self._interrupted:
                self._restart()
            # Ctrl-C can strike between any two lines, or while the state is donated.
            self._interrupted = True
            away = time.perf_counter() - self._last_return
            previous = self._in_flight
            if previous is not None and previous.step.is_constrained:
                self._complete(previous, away)  # the next masks depend on its tokens
                previous = None

            began, programs = time.perf_counter(), len(self.runner.programs)
            step = self._schedule()
            output = self.runner.dispatch(step, self._constrainer(step))
            self._in_flight = None if output is None else InFlight(step, output, began)
            if len(self.runner.programs) > programs:
                self._last_arrival = float("inf")  # compiling spoilt the timing of `previous`

            if previous is not None:
                self._complete(previous, away)
            elif output is None:
                self.grammars.idle()
            self._last_return = time.perf_counter()
            self._interrupted = False

    def abort(self, requests: Iterable[Request]) -> None:
        """Cancel requests, and free what they hold at once."""
        with self._lock:
            for request in requests:
                request.cancel()
            self.scheduler.drop_cancelled()

    def settle(self) -> None:
        """Step until nothing is queued, running or in flight."""
        while self.busy:
            self.step()

    def warm_up(self, threads: int = COMPILE_THREADS) -> None:
        """Compile or load every program that a step can need."""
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

    def replace_weights(self, target: Target | None = None, head: AnyHead | None = None) -> None:
        """Copy in new weights. Unfinished requests keep their tokens, and recompute their KV."""
        with self._lock, without_mesh():
            self.check_open()
            old = self.loaded
            given = {k: new for k, new in {"target": target, "head": head}.items() if new}
            for name, new in given.items():
                check_replaces(old.as_read(name), new, name)
            self._interrupted = True
            self.runner.free_pools()  # the copies need their room
            updated = old.with_weights(given)
            with uninterrupted():
                self.loaded = updated
                self.runner.programs.replace_weights(self.loaded.models)
                for request in self.scheduler.requests:
                    request.forget_partial_scores()
            del old  # the new pools need its room
            self._restart()

    def reset_prefix_cache(self, reset_running_requests: bool) -> bool:
        """Empty the prefix cache, unless a request is unfinished and may not be preempted."""
        with self._lock:
            self.check_open()
            if not reset_running_requests and not all(r.finished for r in self.scheduler.requests):
                return False
            self.drop_prefixes()
            self.scheduler.drop_cancelled()
            return True

    def drop_prefixes(self) -> None:
        """Empty the prefix cache. Unfinished requests keep their tokens, and recompute their KV."""
        with self._lock:
            self.check_open()
            self._interrupted = True
            self.runner.free_pools()  # after any step in flight
            self._restart()

    def _restart(self) -> None:
        """Forget all KV. Unfinished requests go back in the queue, and resume as if preempted."""
        old = self.scheduler
        scheduler = Scheduler(old.capacity, old.prefix_caching)
        # One that was moving between two queues is in both.
        scheduler.waiting.extend(dict.fromkeys(old.requests))
        self.scheduler, self._in_flight = scheduler, None
        self.grammars.prepare(())
        with without_mesh():
            self.runner.reset()
        self._interrupted = False

    def _schedule(self) -> SchedulerOutput:
        scheduler = self.scheduler
        self.grammars.prepare(scheduler.upcoming)
        tree = self.policy.choose(len(scheduler.decoding), measurable=not scheduler.has_prompts)
        return scheduler.schedule(tree)

    def _constrainer(self, step: SchedulerOutput) -> Constrain | None:
        if not step.is_constrained:
            return None
        clients = {each.row: each.request.grammar_client for each in self.scheduler.running}
        return partial(constrain_trees, {row: client for row, client in clients.items() if client})

    def _complete(self, in_flight: InFlight, away: float) -> None:
        """Read a step's results, and time it for the policy.

        `away` is the time between two calls of `Engine.step`. A long one voids the timing.
        """
        step = in_flight.step
        results = StepResults(step, in_flight.output)
        arrived = time.perf_counter()
        seconds = arrived - max(in_flight.dispatched, self._last_arrival)
        self._last_arrival = arrived

        emitted = results.emitted
        batch = len(emitted) - emitted.count(0)  # some may have ended before their round ran
        if step.only_decodes and seconds > 2 * away and 2 * batch > len(emitted):
            self.policy.observe(step.shape, batch, sum(emitted), seconds)
        with uninterrupted():  # `_restart` rebuilds everything but the requests
            self.scheduler.complete(step, results)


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
