"""How far rounding its weights moved a target's predictions, on the same tokens."""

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
    same_top_token: float  # a share of them
    mean_kl: float  # KL(unrounded || rounded), in nats


def measure_agreement(
    loaded: LoadedModels, args: EngineArgs, load_unrounded: Callable[[], Target]
) -> Agreement:
    """On the rounded target's greedy answers. This deletes `loaded`, to make room for the other.

    Only its final states and output layer stay, and logits exist for one answer at a time.
    """
    sequences, is_answer = _answers(loaded.plain(), args)
    finals = [_final_states(loaded.target, token_ids) for token_ids in sequences]
    output = jax.tree.map(jnp.copy, restored(loaded.target.output_layer))
    jax.block_until_ready((finals, output))
    loaded.delete()
    unrounded = load_unrounded()
    with progress_bar() as bar:
        texts = bar.track(list(zip(sequences, finals, strict=True)), description="Comparing")
        results = [jax.device_get(_compare(unrounded, output, *text)) for text in texts]
    delete_models((unrounded, output))
    same, kl = (np.concatenate(part)[is_answer] for part in zip(*results, strict=True))
    return Agreement(len(kl), float(same.mean()), float(kl.mean()))


def _answers(
    loaded: LoadedModels, args: EngineArgs
) -> tuple[list[TokenIds], Bool[np.ndarray, "texts length"]]:
    """Texts padded to one length, and the positions whose next token is part of an answer."""
    prompts = built_in_prompts(loaded)
    lengths = [len(prompt.token_ids) + ANSWER_TOKENS for prompt in prompts]
    engine = Engine(loaded, sized_for(args, loaded, lengths))
    with reported("answering the built-in prompts"):
        run = timed_run(engine, prompts, SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS))
    engine.runner.free_pools()
    following = np.arange(max(len(each.token_ids) for each in run.requests)) + 1
    sequences, is_answer = [], []
    for request in run.requests:
        text = np.array(request.token_ids, np.int32)
        sequences.append(jnp.asarray(np.pad(text, (0, len(following) - len(text)))[None]))
        is_answer.append((following >= request.prompt_length) & (following < len(text)))
    return sequences, np.stack(is_answer)


@jax.jit
def _final_states(target: Target, token_ids: TokenIds) -> Float[Array, "1 length hidden"]:
    return target.states(token_ids).final


@jax.jit
def _compare(
    unrounded: Target, output: Linear, token_ids: TokenIds, final: Float[Array, "1 length hidden"]
) -> tuple[Bool[Array, "1 length"], Float[Array, "1 length"]]:
    p, q = jax.nn.log_softmax(unrounded(token_ids)), jax.nn.log_softmax(output.logits(final))
    return p.argmax(-1) == q.argmax(-1), (jnp.exp(p) * (p - q)).sum(-1)
