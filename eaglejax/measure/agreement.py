"""Measuring how far quantisation moves a target's predictions, on the same tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.engine.args import EngineArgs
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.weights import delete_models, restored
from eaglejax.measure.bench import sized_for
from eaglejax.measure.prompts import built_in_prompts
from eaglejax.measure.runs import timed_run
from eaglejax.models.layers import Linear
from eaglejax.models.target import Target
from eaglejax.progress import progress_bar, reported

ANSWER_TOKENS = 128

TokenIds = Int32[Array, "1 length"]


@dataclass(frozen=True)
class Agreement:
    tokens: int
    same_top_token: float  # the share of those tokens
    mean_kl: float  # KL(unquantised || quantised), in nats


def measure_agreement(
    loaded: LoadedModels, args: EngineArgs, load_unquantised: Callable[[], Target]
) -> Agreement:
    """Compare the quantised target with the unquantised one, on the former's greedy answers.

    This deletes `loaded`, to make room for the other model. Only its final hidden states and its
    output layer are kept, and logits exist for one answer at a time.
    """
    sequences, is_answer = _answers(loaded.plain(), args)
    finals = [_final_states(loaded.target, token_ids) for token_ids in sequences]
    output = jax.tree.map(jnp.copy, restored(loaded.target.output_layer))
    jax.block_until_ready((finals, output))
    loaded.delete()
    unquantised = load_unquantised()
    with progress_bar() as bar:
        pairs = bar.track(list(zip(sequences, finals, strict=True)), description="Comparing")
        results = [jax.device_get(_compare(unquantised, output, *pair)) for pair in pairs]
    delete_models((unquantised, output))
    same, kl = (np.concatenate(part)[is_answer] for part in zip(*results, strict=True))
    return Agreement(len(kl), float(same.mean()), float(kl.mean()))


def _answers(
    loaded: LoadedModels, args: EngineArgs
) -> tuple[list[TokenIds], Bool[np.ndarray, "sequences length"]]:
    """Decode the built-in prompts. Return the padded sequences, and where answers are predicted."""
    prompts = built_in_prompts(loaded)
    lengths = [len(prompt.token_ids) + ANSWER_TOKENS for prompt in prompts]
    engine = Engine(loaded, sized_for(args, loaded, lengths))
    with reported("answering the built-in prompts"):
        run = timed_run(engine, prompts, SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS))
    engine.runner.free_pools()
    following = np.arange(max(len(each.token_ids) for each in run.requests)) + 1
    sequences, is_answer = [], []
    for request in run.requests:
        tokens = np.array(request.token_ids, np.int32)
        sequences.append(jnp.asarray(np.pad(tokens, (0, len(following) - len(tokens)))[None]))
        is_answer.append((following >= request.prompt_length) & (following < len(tokens)))
    return sequences, np.stack(is_answer)


@jax.jit
def _final_states(target: Target, token_ids: TokenIds) -> Float[Array, "1 length hidden"]:
    return target.states(token_ids).final


@jax.jit
def _compare(
    unquantised: Target, output: Linear, token_ids: TokenIds, final: Float[Array, "1 length hidden"]
) -> tuple[Bool[Array, "1 length"], Float[Array, "1 length"]]:
    p, q = jax.nn.log_softmax(unquantised(token_ids)), jax.nn.log_softmax(output.logits(final))
    return p.argmax(-1) == q.argmax(-1), (jnp.exp(p) * (p - q)).sum(-1)
