"""The native product by experts."""

from functools import partial

import jax
import numpy as np
import pytest

from eaglejax.cpu import native
from eaglejax.ops.moe import run_experts

RANDOM = np.random.default_rng(0)
X = np.float32(RANDOM.normal(size=(20, 72)))
# Expert 2 is never chosen, and 5 is no expert.
CHOICES = np.int32([[3, RANDOM.choice([0, 1, 4, 5])] for _ in X])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_chosen_experts_are_read_in_place_and_agree_with_numpy(dtype):
    if not native.is_active():
        pytest.skip("the native kernels do not serve here")
    stacks = tuple(RANDOM.normal(0, 0.1, s).astype(dtype) for s in ((5, 80, 72), (5, 72, 40)))
    gate_up, down = (np.float64([*stack, 0 * stack[0]])[CHOICES] for stack in stacks)
    gate, up = np.split(np.einsum("th,tcih->tci", X, gate_up), 2, -1)
    expected = np.einsum("tci,tchi->tch", gate / (1 + np.exp(-gate)) * up, down)
    for stack in stacks:
        stack[2] = np.nan

    run = jax.jit(partial(run_experts, choices=CHOICES, activation="silu", among=5))
    np.testing.assert_allclose(run(X, stacks=stacks), expected, atol=1e-5)
    assert "[80,72]" not in run.lower(X, stacks=stacks).compile().as_text()
    twice = jax.vmap(partial(run, stacks=stacks))(np.stack([0 * X, X]))
    np.testing.assert_allclose(twice[1], expected, atol=1e-5)
