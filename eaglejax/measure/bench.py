"""Benchmarking speculative against plain decoding. They take turns, so that noise hits both."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from eaglejax.decode.setup import device_defaults
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.batch import Batch
from eaglejax.engine.engine import Engine
from eaglejax.engine.inputs import SMALL_STEP
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.memory import fit_capacity
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.measure.equality import Equality, compare
from eaglejax.measure.runs import Acceptance, Run, timed_run, tokens_per_second
from eaglejax.progress import progress_bar

MIN_PAIRS = 5
LONGEST_ANSWER = 2048  # what the pools leave room for, if max_tokens is not given


@dataclass(frozen=True)
class Speed:
    """One engine's throughput and latency over several runs."""

    tokens_per_second: float
    time_to_first_token: float  # seconds, the median
    host_share: float  # the CPU time of scheduling, dispatch and text, over the wall time

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Speed":
        return cls(
            tokens_per_second(runs),
            statistics.median(run.first_token_seconds for run in runs),
            sum(run.host_seconds for run in runs) / sum(run.seconds for run in runs),
        )


@dataclass(frozen=True)
class Comparison:
    """One row of the benchmark: a set of prompts at one concurrency."""

    prompts: str
    concurrency: int
    pairs: int
    plain: Speed
    speculative: Speed
    speedup: float
    decoding_speedup: float  # with the time to the first token left out
    acceptance: Acceptance
    equality: Equality


class EnginePair:
    """A speculative and a plain engine that share one set of weights."""

    def __init__(self, loaded: LoadedModels, args: EngineArgs) -> None:
        self.speculative, self.plain = Engine(loaded, args), Engine(loaded.plain(), args)

    def warm_up(self) -> None:
        self.speculative.warm_up()
        self.plain.warm_up(threads=1)  # by now two engines hold memory, so compile serially
        for engine in (self.speculative, self.plain):
            # A program's first run is slow too.
            timed_run(engine, [Prompt([0])], SamplingParams(max_tokens=16, ignore_eos=True, seed=0))

    def benchmark(
        self,
        prompt_sets: Mapping[str, Sequence[Prompt]],
        params: SamplingParams,
        concurrency: int,
        least_pairs: int,
    ) -> list[Comparison]:
        """Time both engines. Return a row for all prompts, after one per set at concurrency 1."""
        labelled = [(name, prompt) for name, prompts in prompt_sets.items() for prompt in prompts]
        count = max(-(-len(labelled) // concurrency), least_pairs)
        supply = cycle(labelled)
        timed: list[tuple[str, Run, Run]] = []
        with progress_bar() as bar:
            for index in bar.track(range(count), description=f"Concurrency {concurrency}"):
                names, prompts = zip(*islice(supply, concurrency), strict=True)
                order = [self.plain, self.speculative][:: 1 if index % 2 else -1]
                runs = {engine: timed_run(engine, prompts, params) for engine in order}
                timed.append((names[0], runs[self.plain], runs[self.speculative]))

        groups = [("all", timed)]
        if concurrency == 1 and len(prompt_sets) > 1:
            groups[:0] = [(name, [t for t in timed if t[0] == name]) for name in prompt_sets]
        return [
            self.summary(name, [t[1] for t in group], [t[2] for t in group])
            for name, group in groups
            if len(group) >= MIN_PAIRS
        ]

    def summary(self, name: str, plain: Sequence[Run], speculative: Sequence[Run]) -> Comparison:
        return Comparison(
            prompts=name,
            concurrency=len(plain[0].requests),
            pairs=len(plain),
            plain=Speed.of(plain),
            speculative=Speed.of(speculative),
            speedup=tokens_per_second(speculative) / tokens_per_second(plain),
            decoding_speedup=_seconds_per_token(plain) / _seconds_per_token(speculative),
            acceptance=Acceptance.of(speculative),
            equality=compare(self.plain, plain, speculative),
        )


def _seconds_per_token(runs: Sequence[Run]) -> float:
    decoding = sum(run.seconds - run.first_token_seconds for run in runs)
    return decoding / sum(run.tokens for run in runs)


def sized_for(args: EngineArgs, loaded: LoadedModels, lengths: Sequence[int]) -> EngineArgs:
    """Size the KV pool for just these sequences at once, since two engines will each have one."""
    sequences = args.max_num_seqs or max(device_defaults().max_num_seqs, len(lengths))
    args = replace(args, max_num_seqs=sequences)
    capacity = fit_capacity(args, loaded.models, loaded.trees)
    lookahead = 3 * loaded.trees[-1].lookahead
    slots = (min(length, capacity.max_model_len) + lookahead for length in lengths)
    pages = sum(map(capacity.sizes.pages_for, slots))
    return replace(args, num_blocks=args.num_blocks or pages)


def sized_for_one(
    args: EngineArgs, loaded: LoadedModels, prompts: Sequence[Prompt], params: SamplingParams
) -> EngineArgs:
    """Size an engine for one prompt at a time, with small steps so that few shapes are compiled."""
    longest = max(len(prompt.token_ids) for prompt in prompts)
    step_tokens = max(loaded.trees[-1].size, SMALL_STEP) if longest <= 16 * SMALL_STEP else None
    args = replace(
        args,
        max_num_seqs=args.max_num_seqs or 1,
        max_num_batched_tokens=args.max_num_batched_tokens or step_tokens,
    )
    answer = params.max_tokens or LONGEST_ANSWER
    return sized_for(args, loaded, [longest + answer])


def bench(
    loaded: LoadedModels,
    args: EngineArgs,
    prompt_sets: Mapping[str, Sequence[Prompt]],
    params: SamplingParams,
    concurrencies: Sequence[int],
    least_pairs: int,
) -> list[Comparison]:
    """Compare speculative with plain decoding at each concurrency."""
    prompts = [prompt for prompts in prompt_sets.values() for prompt in prompts]
    most, answer = max(concurrencies), params.max_tokens or LONGEST_ANSWER
    lengths = sorted(len(p.token_ids) + answer for p in prompts * -(-most // len(prompts)))
    engines = EnginePair(loaded, sized_for(args, loaded, lengths[-most:]))
    Batch(engines.plain, prompts, params)  # a bad prompt is refused before the long work
    engines.warm_up()
    tables = (engines.benchmark(prompt_sets, params, size, least_pairs) for size in concurrencies)
    return [row for table in tables for row in table]
