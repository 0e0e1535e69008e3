"""The loop over tiles, against running every expert on every token."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from eaglejax.checkpoint.weights import abstract
from eaglejax.models.config import ExpertsConfig
from eaglejax.models.moe import Experts, Routes
from tests.tiny import tiny_layer

TOKENS, COUNT, UNCHOSEN = 40, 11, [0, 7]
RANDOM = np.random.default_rng(0)
X = np.float32(RANDOM.normal(size=(TOKENS, 32)))
WEIGHTS = np.float32(RANDOM.uniform(size=(TOKENS, 2)))
# Every token chooses expert 5, which so needs three tiles. Padding chooses none.
CHOICES = np.int32([[5, RANDOM.choice([1, 2, 4, 6, 10])] for _ in range(TOKENS)])
X[-2:], CHOICES[-2:] = 0, COUNT


@pytest.fixture(scope="module")
def experts():
    def build(rngs: nnx.Rngs):
        return Experts(tiny_layer(), ExpertsConfig(COUNT, 2, 12), rngs)

    return jax.tree.map(lambda w: np.float32(RANDOM.normal(0, 0.2, w.shape)), abstract(build))


def routed(experts, x, weights):
    return experts(x, Routes(CHOICES, weights))


def with_every_expert(experts, x, weights):
    gate, up = jnp.split(jnp.einsum("th,eih->tei", x, experts.gate_up_proj[...]), 2, axis=-1)
    each = jnp.einsum("tei,ehi->teh", jax.nn.silu(gate) * up, experts.down_proj[...])
    return jnp.einsum("tc,tce,teh->th", weights, jax.nn.one_hot(CHOICES, COUNT), each)


def test_results_and_gradients_are_right_and_unchosen_experts_are_never_read(experts):
    def outcome(function, experts):
        @jax.jit
        def run(*inputs):
            result, pull_back = jax.vjp(function, *inputs)
            return result, pull_back(jnp.cos(result))

        return run(experts, X, WEIGHTS)

    poisoned = jax.tree.map(np.copy, experts)
    for stack in jax.tree.leaves(poisoned):
        stack[UNCHOSEN] = np.nan
    found = outcome(routed, poisoned)
    with jax.default_matmul_precision("highest"):  # the default is lower on a TPU or GPU
        expected = outcome(with_every_expert, experts)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("platform", ["tpu", "cuda", "cpu"])
def test_no_product_spans_the_experts(experts, platform):
    def products(function):
        traced = jax.jit(jax.grad(lambda *inputs: (function(*inputs) ** 2).sum())).trace(
            experts, X, WEIGHTS
        )
        return "\n".join(
            re.findall(r".*dot.*", traced.lower(lowering_platforms=(platform,)).as_text())
        )

    assert f"<{COUNT}x" in products(with_every_expert)
    assert "<24x32x" in (tiled := products(routed))
    assert f"{COUNT}x" not in tiled
