"""GRPO in which the rollout, the policy's update and the head's update are one jitted step.

    python examples/grpo.py

The task is a toy: use even token ids. It is run twice, with the head frozen and with it learning.
The policy learns the same either way, but only a head that follows it keeps the rollouts fast.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import eaglejax

TINY = Path(__file__).resolve().parent.parent / "tests/golden"
PROMPTS, GROUP = 2, 8  # each step samples a group of answers to each of its prompts
PROMPT_TOKENS, NEW_TOKENS = 4, 20
TEMPERATURE = 0.9
CLIP = 0.2  # how far a token's probability may move from the rollout's
POLICY_RATE, HEAD_RATE = 1e-3, 3e-3
CHAIN = {"num_speculative_tokens": 3}
ADAM = optax.scale_by_adam()  # the rate is applied apart, so that it can be an argument


def reward(tokens, mask):
    return (tokens % 2 == 0).mean(-1, where=mask)


def descend(model, moments, loss, rate):
    """One Adam step on a model's `nnx.Param`s. A head also holds integers, which must stay."""
    graph, weights, rest = nnx.split(model, nnx.Param, ...)
    gradient = jax.grad(lambda weights: loss(nnx.merge(graph, weights, rest)))(weights)
    direction, moments = ADAM.update(gradient, moments)
    weights = optax.apply_updates(weights, optax.tree.scale(-rate, direction))
    return nnx.merge(graph, weights, rest), moments


@jax.jit(compiler_options=eaglejax.compiler_options())
def step(state, seed, head_rate):
    (target, target_moments), (head, head_moments) = state
    prompt_key, sample_key = jax.random.split(jax.random.key(seed))
    prompts = jax.random.randint(prompt_key, (PROMPTS, PROMPT_TOKENS), 0, target.config.vocab_size)
    prompts, lengths = prompts.repeat(GROUP, axis=0), jnp.full(PROMPTS * GROUP, PROMPT_TOKENS)
    out = eaglejax.generate(
        target,
        head,
        prompts,
        lengths,
        key=sample_key,
        max_new_tokens=NEW_TOKENS,
        temperature=TEMPERATURE,
        speculative_config=CHAIN,
        logprobs_mode="processed_logprobs",  # raw ones would bias the ratio below
    )

    # These prompts are equally long. For ragged ones, see docs/training.md.
    tokens, ends = jnp.concatenate([prompts, out.tokens], axis=1), lengths + out.lengths
    places = jnp.arange(tokens.shape[1])
    answered = (places >= lengths[:, None]) & (places < ends[:, None])
    rewards = reward(tokens, answered)
    advantages = jax.nn.standardize(rewards.reshape(PROMPTS, GROUP)).reshape(-1, 1)

    def policy_loss(target):
        # With one update for each rollout, only rounding keeps the ratio from 1.
        logprobs = eaglejax.score(target, tokens, ends, TEMPERATURE)[:, PROMPT_TOKENS:]
        ratio = jnp.exp(logprobs - out.logprobs)
        gains = jnp.minimum(advantages * ratio, advantages * ratio.clip(1 - CLIP, 1 + CLIP))
        return -gains.mean(where=answered[:, PROMPT_TOKENS:])

    def head_loss(head):
        return eaglejax.head_loss(head, target, tokens, answered)

    state = (
        descend(target, target_moments, policy_loss, POLICY_RATE),
        descend(head, head_moments, head_loss, head_rate),
    )
    # The first new token comes from the prompt's pass, which is not a round.
    tokens_a_round = (out.lengths - 1).sum() / jnp.maximum(out.rounds.sum(), 1)
    return state, out.failed.any(), rewards.mean(), tokens_a_round


def start(model, head_path):
    # On an accelerator the arithmetic is still 16-bit, but small updates need float32 weights.
    target = eaglejax.load_target(model, param_dtype="float32")
    models = target, eaglejax.load_head(head_path, target)
    return tuple((each, ADAM.init(nnx.state(each, nnx.Param))) for each in models)


def train(state, steps, head_rate):
    """Each step's reward, and its acceptance length."""
    history = []
    for seed in range(steps):
        state, failed, *figures = step(state, seed, head_rate)
        if failed:  # inside `jax.jit`, nothing could raise
            raise FloatingPointError(f"the policy's logits were not finite at step {seed}")
        history.append(figures)
    return np.array(jax.device_get(history)).T


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=TINY / "targets/llama3")
    parser.add_argument("--head", default=TINY / "eagle3-original/head")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args(arguments)
    state = start(options.model, options.head)

    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    frozen, updated = (train(state, options.steps, rate) for rate in (0.0, HEAD_RATE))

    print("       head frozen           head updated")
    print("step   reward  tokens/round  reward  tokens/round")
    for first in range(0, options.steps, 5):
        means = np.concatenate([frozen, updated])[:, first : first + 5].mean(-1)
        print("{:4} {:8.2f} {:13.2f} {:7.2f} {:13.2f}".format(first, *means))
    print("compiles:", events.count("/jax/core/compile/backend_compile_duration"))


if __name__ == "__main__":
    main()
