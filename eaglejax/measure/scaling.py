"""Measuring how time and memory scale as the queue or the context grows tenfold."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

from eaglejax.engine.args import EngineArgs
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.outputs import CompletionOutput
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.errors import EaglejaxError
from eaglejax.measure.bench import MIN_PAIRS, sized_for
from eaglejax.measure.bounds import Workload
from eaglejax.measure.runs import Run, timed_run
from eaglejax.models.sharding import model_devices
from eaglejax.progress import progress_bar
from eaglejax.utils.system import resident_bytes

QUEUES = (100, 1000)
CONTEXTS = (400, 4000)
SHORT = 4  # tokens in a queued request's prompt, and in its answer
ANSWER = 32

Sample = tuple[Run, int]  # a run, and the peak resident bytes during it


@dataclass(frozen=True)
class Growth:
    """Ratios of the large case to the small one."""

    what: str
    sizes: tuple[int, int]
    work: float
    time: float
    memory: float


def scaling(loaded: LoadedModels, args: EngineArgs) -> list[Growth]:
    config, rng = loaded.target.config, random.Random(0)
    longest = min(CONTEXTS[1], (args.max_model_len or config.max_positions) - ANSWER)
    if longest < 10:
        raise EaglejaxError(f"scaling needs a context of at least {ANSWER + 10} tokens")
    contexts = longest // 10, longest
    engine = Engine(loaded, sized_for(args, loaded, [longest + ANSWER]))
    engine.warm_up()

    def sample(requests: int, length: int, answer: int) -> Sample:
        """Time a batch of random prompts, which share no cached prefix."""
        prompts = [Prompt(rng.choices(range(config.vocab_size), k=length)) for _ in range(requests)]
        params = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True)
        resident = []

        def watch(delta: CompletionOutput) -> None:
            if delta.finish_reason:
                resident.append(resident_bytes())

        run = timed_run(engine, prompts, params, watch)
        return run, max(resident)

    queued = _alternate("Queue", QUEUES, lambda size: sample(size, SHORT, SHORT))
    long = _alternate("Context", contexts, lambda size: sample(1, size, ANSWER))
    devices = model_devices(loaded.models)
    small, large = (Workload(None, devices, 1, size, args.kv_dtype) for size in contexts)
    loaded = replace(loaded, target=loaded.as_read("target"), head=loaded.as_read("head"))
    prefill = large.prompt(loaded.target).flops / small.prompt(loaded.target).flops
    decode = _round_bytes(loaded, large) / _round_bytes(loaded, small)
    return [
        _growth("queued requests", QUEUES, QUEUES[1] / QUEUES[0], queued, lambda run: run.seconds),
        _growth("context: the prompt", contexts, prefill, long, attrgetter("first_token_seconds")),
        _growth("context: a round", contexts, decode, long, _round_seconds),
    ]


def _alternate(
    title: str, sizes: tuple[int, int], sample: Callable[[int], Sample]
) -> list[tuple[Sample, Sample]]:
    with progress_bar() as bar:
        pairs = bar.track(range(MIN_PAIRS), description=title)
        return [(sample(sizes[0]), sample(sizes[1])) for _ in pairs]


def _growth(
    what: str,
    sizes: tuple[int, int],
    work: float,
    pairs: list[tuple[Sample, Sample]],
    seconds: Callable[[Run], float],
) -> Growth:
    time = statistics.median(seconds(large) / seconds(small) for (small, _), (large, _) in pairs)
    # Compare with the first small run, since a later one may keep a large one's memory.
    return Growth(what, sizes, work, time, max(large[1] for _, large in pairs) / pairs[0][0][1])


def _round_seconds(run: Run) -> float:
    return (run.seconds - run.first_token_seconds) / len(run.requests[0].output.accepted)


def _round_bytes(loaded: LoadedModels, work: Workload) -> int:
    models_and_tree = loaded.models, loaded.trees[-1]
    return (work.propose(*models_and_tree) + work.verify(*models_and_tree)).bytes
