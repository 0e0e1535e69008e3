"""A self-test on the user's GPU that loops inside CUDA graphs give the right tokens.

XLA leaves loops out of its graphs by default, and can start a captured one before its inputs are
written. So a tiny model decodes under XLA's defaults and under the engine's options, and the engine
captures loops only if the two agree. The result is kept in the compile cache.
"""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int32

from eaglejax.checkpoint.weights import abstract
from eaglejax.compile.key import step_options
from eaglejax.config import SpeculativeConfig, TreeShape
from eaglejax.decode.round import RoundOutput, propose, verify
from eaglejax.decode.setup import initial_state
from eaglejax.decode.state import PROCESSED, DraftPlan, Models, RoundSettings, State, VerifyPlan
from eaglejax.draft.eagle.model import EagleHead, HeadConfig
from eaglejax.draft.registry import select_drafter
from eaglejax.engine.inputs import StepInputs, sequence_row
from eaglejax.engine.memory import Capacity
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.request import RequestRules
from eaglejax.engine.scheduler_output import ScheduledRequest
from eaglejax.kvcache.paged import ring_tables
from eaglejax.models.config import LayerConfig, TargetConfig
from eaglejax.models.rope import Rope
from eaglejax.models.target import Target
from eaglejax.ops.selftest import RETRY, Fault, cached_selftest, in_new_thread

log = logging.getLogger(__name__)

VOCAB, HIDDEN, MAX_LENGTH, PAGE_SIZE = 1024, 32, 64, 16
ROUNDS, REPEATS, ALTERNATIVES = 8, 3, 2
LOGPROB_TOLERANCE = 1e-3
TREE = TreeShape(depth=3, width=2, size=4)
SETTINGS = RoundSettings(
    TREE, "xla", logit_rows=8, max_alternatives=ALTERNATIVES, logprobs_mode=PROCESSED
)
# Between them, these run each of the sampler's loops for no iteration and for several.
SAMPLING = {
    "greedy": SamplingParams(temperature=0),
    "sampled": SamplingParams(seed=0),
    "filtered": SamplingParams(seed=0, top_k=20, top_p=0.6, frequency_penalty=0.5),
}


class Size(NamedTuple):
    """A step's sequences, and the nodes of each one's tree."""

    sequences: int
    nodes: int


SIZES = Size(1, 1), Size(1, TREE.size), Size(4, TREE.size)

Inputs = tuple[State, DraftPlan, VerifyPlan]


class Rounds(NamedTuple):
    """One round, compiled with XLA's default options and with loops captured."""

    default: Callable
    captured: Callable


class Output(NamedTuple):
    """What a few rounds gave. A draft that was lost shows too, as a shorter text."""

    tokens: Int32[np.ndarray, "sequences capacity"]
    top_logprobs: Float[np.ndarray, "emitted alternatives"]

    def matches(self, other: "Output") -> bool:
        return (
            np.array_equal(self.tokens, other.tokens)
            and self.top_logprobs.shape == other.top_logprobs.shape
            and np.allclose(self.top_logprobs, other.top_logprobs, atol=LOGPROB_TOLERANCE)
        )


def graph_loops_work(device: Any) -> bool:
    """Whether the engine may capture loops in CUDA graphs on this device."""
    return device.platform == "gpu" and _passes(device)


@cache
def _passes(device: Any) -> bool:
    attempt = partial(_attempt, device)
    if failure := in_new_thread(
        cached_selftest, "a round with loops in CUDA graphs", SIZES, attempt, device
    ):
        log.warning("loops stay out of CUDA graphs, which is slower: %s (%s)", failure, RETRY)
    return not failure


def _attempt(device: Any) -> Fault | None:
    try:
        with jax.default_device(device), jax.disable_jit(False):
            models = _tiny_models()
            return _compare(models, _compile(models, device.platform))
    except jax.errors.JaxRuntimeError as error:
        return Fault.of_failed_run(error)


def _compile(models: Models, platform: str) -> dict[Size, Rounds]:
    """Compile a round of each size under both sets of options, in parallel."""
    both_options = [{}, step_options(platform, graph_loops=True)]
    with ThreadPoolExecutor() as threads:
        compiling = {}
        for size in SIZES:
            lowered = _round.lower(models, *_inputs(models, size, SAMPLING["greedy"]))
            compiling[size] = threads.map(lowered.compile, both_options)
        return {size: Rounds(*programs) for size, programs in compiling.items()}


def _compare(models: Models, rounds: dict[Size, Rounds]) -> Fault | None:
    """Find the first case in which captured loops change the output, if there is one."""
    for size, (name, params) in product(SIZES, SAMPLING.items()):
        default, captured = rounds[size]
        inputs = _inputs(models, size, params)
        expected = _decode(default, models, inputs)
        if not all(expected.matches(_decode(captured, models, inputs)) for _ in range(REPEATS)):
            return Fault(f"differs from XLA's defaults ({name}, {size.sequences} x {size.nodes})")
    return None


def _decode(run_round: Callable, models: Models, inputs: Inputs) -> Output:
    """Run a few rounds back to back, as the engine dispatches them."""
    (state, *plans), outputs = jax.device_put(inputs), []
    for _ in range(ROUNDS):
        state, output = run_round(models, state, *plans)
        outputs.append(output)
    logprobs = [each.sampled.top_logprobs[: each.starts[-1]] for each in jax.device_get(outputs)]
    return Output(np.asarray(state.sequences.tokens), np.vstack(logprobs))


@partial(jax.jit, donate_argnames="state")
def _round(
    models: Models, state: State, draft_plan: DraftPlan, verify_plan: VerifyPlan
) -> tuple[State, RoundOutput]:
    tables = ring_tables(state.cache.sizes, len(state.drafter_state))
    state, tree = propose(models, state, tables, draft_plan, SETTINGS)
    return verify(models, state, tables, tree, verify_plan, SETTINGS)


def _tiny_models() -> Models:
    """Make a one-layer target with an EAGLE-3 head and lookup. NumPy's weights need no compile."""
    layers = (LayerConfig(HIDDEN, HIDDEN, 2, 1, HIDDEN // 2, 1e-6, Rope()),)
    target_config = TargetConfig(layers, VOCAB, MAX_LENGTH, tied_embeddings=False)
    head_config = HeadConfig("eagle3", layers, (0, 1), HIDDEN, VOCAB, VOCAB)
    random = np.random.default_rng(0)

    def weight(shaped: jax.ShapeDtypeStruct) -> jax.Array:
        values = random.normal(scale=HIDDEN**-0.5, size=shaped.shape) + (shaped.ndim == 1)
        return jax.device_put(values.astype(shaped.dtype))

    shapes = abstract(partial(Target, target_config)), abstract(partial(EagleHead, head_config))
    target, head = jax.tree.map(weight, shapes)
    return Models(target, select_drafter(SpeculativeConfig(), head))


def _inputs(models: Models, size: Size, params: SamplingParams) -> Inputs:
    """Make host arrays for sequences whose prompts are one token each, and so need no prefill."""
    count, tokens = size.sequences, size.sequences * size.nodes
    capacity = Capacity(MAX_LENGTH, count, tokens, PAGE_SIZE, count * MAX_LENGTH // PAGE_SIZE)
    rules = RequestRules(VOCAB, (), MAX_LENGTH, MAX_LENGTH, None)
    requests = [rules.samples([token], params)[0] for token in range(count)]
    rows = [sequence_row(request.for_device(0, 0, 0), MAX_LENGTH, VOCAB) for request in requests]
    sequences = jax.tree.map(lambda *column: np.stack(column), *rows)
    shapes = jax.eval_shape(lambda: initial_state(models, sequences, capacity.sizes))
    zeros = jax.tree.map(lambda shaped: np.zeros(shaped.shape, shaped.dtype), shapes)

    inputs = StepInputs(capacity, TREE, VOCAB)
    scheduled = [
        ScheduledRequest(row, row, tree_size=size.nodes, logprobs=ALTERNATIVES)
        for row in range(count)
    ]
    plans = inputs.draft_plan(count, scheduled, TREE), inputs.verify_plan(tokens, scheduled)
    return replace(zeros, sequences=sequences), *plans
