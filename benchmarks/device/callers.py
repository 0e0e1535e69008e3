"""`LLM` and `generate` on random weights: called as users call them, and timed by the round."""

import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np

import eaglejax
from benchmarks.device.harness import TURNS
from benchmarks.device.models import default_tree, own_drafter, random_models, tree_config
from eaglejax import SamplingParams
from eaglejax.compile.cache import CompileCache
from eaglejax.config import TreeShape
from eaglejax.decode.weight_format import Device
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import LoadedModels, prepared
from eaglejax.engine.memory import Capacity
from eaglejax.engine.policy import SpeculationPolicy
from eaglejax.engine.runner import Runner
from eaglejax.engine.scheduler_output import SchedulerOutput

Sampling = Mapping[str, Any]  # arguments of `SamplingParams`

GREEDY: Sampling = {"temperature": 0}
SAMPLED: Sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}  # as Qwen3 ships
SETTLING_STEPS = 2  # dispatched before the host first waits for a decoding step
PALLAS_BACK_ENDS = {"mosaic_gpu": "Mosaic GPU", "triton": "Triton", "tpu_custom_call": "TPU"}


class Round(NamedTuple):
    """What a round of the engine took, while all its requests were decoding."""

    seconds: float
    dispatch_seconds: float  # the host's own work, most of which overlaps with the device's
    tree: TreeShape


class Dispatch(NamedTuple):
    step: SchedulerOutput
    start: float
    seconds: float


class TimedLLM:
    """An `LLM`, with a record of the kernels in its programs."""

    def __init__(self, llm: eaglejax.LLM, kernels: set[str]) -> None:
        self.llm, self._kernels = llm, kernels
        self._random = np.random.default_rng(0)

    @property
    def kernels(self) -> str:
        return listed(self._kernels)

    @property
    def loaded(self) -> LoadedModels:
        return self.llm._engine.loaded

    @property
    def capacity(self) -> Capacity:
        return self.llm._engine.capacity

    def seconds(self, requests: int, prompt: int, answer: int, sampling: Sampling) -> float:
        """Time `LLM.generate` on new random prompts, which the prefix cache cannot shorten."""
        ids = self._random.integers(self.loaded.target.config.vocab_size, size=(requests, prompt))
        prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
        params = SamplingParams(max_tokens=answer, ignore_eos=True, **sampling)
        start = time.perf_counter()
        results = self.llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        if any(len(result.outputs[0].token_ids) != answer for result in results):
            raise RuntimeError("an answer was cut short, so its time would mislead")
        return seconds

    def round(
        self, nodes: int, requests: int, prompt: int, rounds: int, sampling: Sampling = GREEDY
    ) -> Round:
        """Time a round, as the median of a few calls' means over at least `rounds`."""
        answer, periods, dispatches = 2 * rounds, [], []
        with self.drafting(nodes) as tree:
            while len(periods) < 1 + TURNS:  # the first call compiles
                with _recorded_dispatches() as all_steps:
                    self.seconds(requests, prompt, answer, sampling)
                full = [each for each in all_steps if _decodes(each.step, requests, tree)]
                if not full:
                    raise RuntimeError(f"no step had room for {requests} x {tree.size} nodes")
                if len(steady := full[SETTLING_STEPS:]) < rounds:
                    answer *= 2  # a random model may repeat itself, and then lookup is accepted
                    continue
                periods.append((steady[-1].start - steady[0].start) / (len(steady) - 1))
                dispatches.append(statistics.mean(each.seconds for each in steady))
        return Round(statistics.median(periods[1:]), statistics.median(dispatches[1:]), tree)

    @contextmanager
    def drafting(self, nodes: int) -> Iterator[TreeShape]:
        """Hold the engine to one of its trees. It would soon give up on a random head."""
        tree = default_tree(self.loaded, nodes)
        with patch.object(SpeculationPolicy, "choose", lambda *_, **__: tree):
            yield tree


def _decodes(step: SchedulerOutput, requests: int, tree: TreeShape) -> bool:
    sizes = [each.tree_size for each in step.scheduled]
    return step.only_decodes and sizes == [tree.size] * requests


@contextmanager
def random_llm(
    preset: str, drafts: bool, xla_options: Mapping[str, Any] | None = None, **arguments: Any
) -> Iterator[TimedLLM]:
    """Make `LLM(**arguments)` at a preset's shapes, and free the device afterwards.

    Only the reading of checkpoints is replaced. With `xla_options` the compile cache is bypassed,
    since its keys would not cover them.
    """
    kernels: set[str] = set()
    cached, speculation = CompileCache.program, own_drafter(preset) if drafts else None

    def load_models(args: EngineArgs) -> LoadedModels:
        device = Device.of(jax.local_devices()[0])
        return prepared(random_models(preset, args), args, device)

    def program(cache: CompileCache, region: str, key: Any, lower: Callable) -> Any:
        built = lower().compile(xla_options) if xla_options else cached(cache, region, key, lower)
        kernels.update(kernels_in(built.as_text()))
        return built

    with (
        patch("eaglejax.engine.engine.load_models", load_models),
        patch.object(CompileCache, "program", program),
        eaglejax.LLM(preset, speculative_config=speculation, **arguments) as llm,
    ):
        yield TimedLLM(llm, kernels)


@contextmanager
def _recorded_dispatches() -> Iterator[list[Dispatch]]:
    dispatches: list[Dispatch] = []
    dispatch = Runner.dispatch

    def timed(runner: Runner, step: SchedulerOutput, *others: Any) -> Any:
        start = time.perf_counter()
        output = dispatch(runner, step, *others)
        dispatches.append(Dispatch(step, start, time.perf_counter() - start))
        return output

    with patch.object(Runner, "dispatch", timed):
        yield dispatches


@contextmanager
def random_pair(preset: str, quantization: str | None = None) -> Iterator[LoadedModels]:
    """Give a target and head like those of `load_target` and `load_head`, and then free them."""
    args = EngineArgs(speculative_config=own_drafter(preset), quantization=quantization)
    loaded = random_models(preset, args)
    try:
        yield loaded
    finally:
        loaded.delete()


class Rollout:
    """`generate` on random prompts, under a `jax.jit` with the options that users get.

    Its tree has at most `nodes`. With None, `generate` chooses.
    """

    def __init__(
        self,
        loaded: LoadedModels,
        nodes: int | None,
        batch: int,
        prompt: int,
        answer: int,
        xla_options: Mapping[str, Any] | None = None,
        weight_format: str = "auto",
    ) -> None:
        vocab_size, (head, config) = loaded.target.config.vocab_size, drafter_for(loaded, nodes)
        prompts = np.random.default_rng(0).integers(0, vocab_size, (batch, prompt), np.int32)
        self._arguments = loaded.target, head, prompts, np.full(batch, prompt, np.int32)
        self._no_eos = np.full(batch, vocab_size, np.int32)
        fixed = {"speculative_config": config, "weight_format": weight_format}
        generate = partial(eaglejax.generate, max_new_tokens=answer, **fixed)
        jitted = jax.jit(generate, compiler_options=eaglejax.compiler_options())
        lowered = jitted.lower(*self._arguments, **_traced(GREEDY), eos_token_ids=self._no_eos)
        self._program = lowered.compile(xla_options)
        self.kernels = listed(kernels_in(self._program.as_text()))

    def seconds_per_round(self, sampling: Sampling = GREEDY) -> float:
        return self.seconds(sampling)[1]

    def seconds(self, sampling: Sampling = GREEDY) -> tuple[float, float]:
        """Time a call that ends after its prefill, and each round that a whole call adds."""
        call = partial(self._program, *self._arguments, **_traced(sampling))

        def timed(eos: np.ndarray) -> tuple[float, Any]:
            start = time.perf_counter()
            out = jax.block_until_ready(call(eos_token_ids=eos))
            return time.perf_counter() - start, jax.device_get(out)

        whole, out = timed(self._no_eos)
        if out.failed.any():
            raise RuntimeError("`generate` could not sample a valid token")
        start = timed(out.tokens[:, 0])[0]
        return start, (whole - start) / int(out.rounds.max())


def drafter_for(loaded: LoadedModels, nodes: int | None) -> tuple[Any, dict[str, Any] | None]:
    """Return `generate`'s `head` and `speculative_config` for a default tree, or for its choice."""
    if nodes == 1:
        return None, None
    method = {} if loaded.head else {"method": "ngram"}
    return loaded.head, method | (tree_config(default_tree(loaded, nodes)) if nodes else {})


def _traced(sampling: Sampling) -> dict[str, Any]:
    """Return `generate`'s sampling arguments as arrays, so that one program serves them all."""
    given = SamplingParams(**sampling)
    return {
        "key": jax.random.key(0),
        "temperature": np.float32(given.temperature),
        "top_k": np.int32(given.top_k),
        "top_p": np.float32(given.top_p),
    }


def kernels_in(hlo: str) -> set[str]:
    """Name the Pallas kernels and library calls in a compiled program. The rest is XLA's own."""
    found = set()
    for target, rest in re.findall(r'custom_call_target="([^"]+)"(.*)', hlo):
        back_end = next((name for key, name in PALLAS_BACK_ENDS.items() if key in target), None)
        named = re.search(r'op_name="[^"]*?([^/"]+)/[^/"]+"', rest)
        found.add(f"{named[1]} ({back_end})" if back_end and named else target.lstrip("_"))
    return found


def listed(kernels: set[str]) -> str:
    return ", ".join(sorted(kernels)) or "XLA's only"
