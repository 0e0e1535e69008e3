"""A start-up check that the rollout's target gives the same logprobs as tunix's actor."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Float, Int32
from tunix.models.qwen3.model import Qwen3
from tunix.rl.common import compute_per_token_logps

from eaglejax.checkpoint.weights import on_host
from eaglejax.errors import EaglejaxError
from eaglejax.tunix.families import ActorMapping
from eaglejax.tunix.mirror import LORA_B, Mirror, named_weights, on_device
from eaglejax.tunix.tokens import PAD, trained_logprobs

log = logging.getLogger(__name__)

ROWS, LENGTH = 2, 128
# On the mean difference, in nats. A limit on the maximum would fail on near ties between experts.
TOLERANCE = 5e-4
ADAPTER_GAIN = 0.3  # the rough size of a randomised adapter's output, relative to its input


def verified_mapping(
    actor: nnx.Module, candidates: Sequence[ActorMapping], lora_alpha: float | None, mesh: Mesh
) -> ActorMapping:
    """Return the candidate whose logprobs on random tokens match the actor's, or raise.

    Both sides run in float32, whatever they use later: 16-bit rounding would hide a real fault.
    """
    graph, state = nnx.split(_in_float32(actor))
    state = jax.tree.map(on_device, state)
    if lora_alpha is not None:
        _randomise_adapters(state, lora_alpha)
    vocab_size = candidates[0].config.vocab_size
    tokens = np.random.default_rng(0).integers(vocab_size, size=(ROWS, LENGTH), dtype=np.int32)
    tokens[0, : LENGTH // 8] = PAD
    prompts, answers = np.split(tokens, [LENGTH // 4], axis=1)

    def our_logprobs(mapping: ActorMapping) -> Float[np.ndarray, "rows answer"]:
        exact = replace(mapping, config=replace(mapping.config, dtype="float32"))
        target = Mirror(exact, named_weights(state), lora_alpha, mesh).target
        return trained_logprobs(target, prompts, answers, 1.0)

    ours = np.stack([our_logprobs(mapping) for mapping in candidates])
    gaps = np.abs(ours - _actor_logprobs(graph, state, prompts, answers)).mean((1, 2))
    if not np.isfinite(gaps).all():
        raise EaglejaxError("the actor's log-probabilities are not finite: check its weights")
    if gaps.min() > TOLERANCE:
        cause = "it computes something that tunix's own model does not"
        if lora_alpha is not None:
            cause = f"its LoRA alpha is not {lora_alpha:g}, or {cause}"
        raise EaglejaxError(
            f"the rollout's log-probabilities differ from the actor's by {gaps.min():.2g} on "
            f"average, where {TOLERANCE} is allowed: {cause}"
        )
    configured, verified = candidates[0], candidates[gaps.argmin()]
    if verified is not configured:
        thetas = (mapping.config.layers[0].rope.theta for mapping in (configured, verified))
        log.warning("the actor ignores its rope_theta of %.0f; like it, rollouts use %.0f", *thetas)
    return verified


def _in_float32(actor: nnx.Module) -> nnx.Module:
    """Clone the actor so that it computes in float32 given float32 weights. Arrays are shared."""
    clone = nnx.clone(actor)
    if isinstance(clone, Qwen3):
        config = replace(clone.config, use_flash_attention=False)  # which needs longer rows
        clone.set_attributes(dtype=jnp.float32, config=config)
    return clone


def _randomise_adapters(state: nnx.State, lora_alpha: float) -> None:
    """Add noise to each LoRA B. A new adapter's is zero, so any alpha would pass the check."""
    random = np.random.default_rng(0)
    for path, variable in nnx.to_flat_state(state):
        if str(path[-1]).endswith(LORA_B):
            b = variable.get_value()
            noise = random.normal(0, ADAPTER_GAIN * len(b) ** 0.5 / lora_alpha, b.shape)
            variable.set_value(b + noise.astype(b.dtype))


def _actor_logprobs(
    graph: nnx.GraphDef,
    state: nnx.State,
    prompts: Int32[np.ndarray, "rows prompt"],
    answers: Int32[np.ndarray, "rows answer"],
) -> Float[np.ndarray, "rows answer"]:
    def widened(x: Any) -> Any:
        return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

    @jax.jit  # so that XLA may widen each weight only when it is needed
    def logprobs(state: nnx.State) -> jax.Array:
        wide = jax.tree.map(widened, state)
        return compute_per_token_logps(graph, wide, prompts, answers, pad_id=PAD, eos_id=PAD)

    with jax.default_matmul_precision("highest"):
        return on_host(logprobs(state))
