"""`head_loss`, for the user's own optimiser."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from eaglejax.draft.eagle.unroll import unroll
from eaglejax.models.config import FINAL_STATE
from eaglejax.train.data.corpus import Batch
from eaglejax.train.head_loss import head_loss
from tests.drafting import draft_logits
from tests.models.folders import refused
from tests.tiny import tiny_head, tiny_target

STEPS = 2
IDS = np.random.default_rng(0).integers(0, 32, (3, 47))  # two blocks, the last with padding
MASK = (np.arange(47) >= 5) & (np.arange(47) < np.array([[47], [20], [9]]))
PADDED = np.where(MASK | (np.arange(47) < 5), IDS, -100)
KINDS = {
    "narrow": {"width": 16, "aux_layers": (0, 1, 1), "draft_vocab_size": 24},
    "eagle1": {
        "method": "eagle",
        "aux_layers": (FINAL_STATE,),
        "own_output": False,
        "final_norm": False,
    },
}


@pytest.fixture(scope="module")
def target():
    return tiny_target()


def plain_loss(head, target):
    """The definition, with all logits at once."""
    positions = np.tile(np.arange(47), (3, 1))
    features = target.states(IDS).features(head.config.aux_layers)
    states = unroll(head, target, Batch(IDS, features, positions, positions, MASK), STEPS)
    labels = jax.nn.softmax(target(IDS)[..., head.target_ids])
    counted = MASK & jnp.isin(IDS, head.target_ids)
    total = 0
    for step, state in enumerate(states):
        logits = draft_logits(head, target, state[:, : -2 - step])
        losses = optax.softmax_cross_entropy(logits, labels[:, 1 + step : -1])
        total += 0.8**step * (losses * counted[:, 2 + step :]).sum()
    return total / MASK.sum()


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_and_its_gradient_are_the_plain_ones_and_spare_the_target(kind):
    # The narrow head's logits have no cap. The other borrows the output layer, cap and all.
    target = tiny_target(logit_cap=2.0, embedding_scale=3.0)
    graph, weights, rest = nnx.split(tiny_head(target, **KINDS[kind]), nnx.Param, ...)

    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1))
    def blocked(weights, target, ids, mask):
        return 3 * head_loss(nnx.merge(graph, weights, rest), target, ids, mask, STEPS)

    def plain(weights, target):
        return 3 * plain_loss(nnx.merge(graph, weights, rest), target)

    loss, (gradient, to_target) = blocked(weights, target, PADDED, MASK)
    expected = jax.jit(jax.value_and_grad(plain))(weights, target)
    for found, true in zip(*map(jax.tree.leaves, ((loss, gradient), expected)), strict=True):
        np.testing.assert_allclose(found, true, rtol=1e-4, atol=1e-5)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(jax.device_get(to_target)))

    def results(ids, mask):
        return np.hstack(
            [np.ravel(x) for x in jax.tree.leaves(blocked(weights, target, ids, mask))]
        )

    # An empty selection adds nothing, whatever the ids: a lone row, or it and a copy, weigh alike.
    assert not results(PADDED, MASK & False).any()
    twice, alone = [1, 1, 2], np.array([[False], [True], [False]])
    both = results(IDS[twice], MASK[twice] & np.array([[True], [True], [False]]))
    assert np.isfinite(both).all()
    assert both.any()
    for padding in (-100, 10**6):
        ids = np.where(alone & (PADDED >= 0), IDS, padding)
        np.testing.assert_allclose(results(ids, MASK & alone), both, rtol=1e-4, atol=1e-5)


def test_no_array_holds_a_batch_of_logits():
    rows, vocab = 128 * 64, 8191
    target = jax.eval_shape(lambda: tiny_target(vocab=vocab))
    head = jax.eval_shape(lambda: tiny_head(target))
    ids = np.zeros((128, 64), np.int32)
    compiled = jax.jit(jax.value_and_grad(head_loss)).lower(head, target, ids, ids).compile()
    shapes = re.findall(r"f32\[([\d,]+)\]", compiled.as_text())
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) < rows * vocab / 4
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * rows * vocab


def test_bad_arguments_are_named(target):
    head = jax.eval_shape(lambda: tiny_head(target))
    for arguments, cause in [
        ((target, head, IDS, MASK), "a head and then its target"),
        ((head, target, IDS[0], MASK[0]), "token_ids must be"),
        ((head, target, IDS / 1, MASK), "must be integers"),
        ((head, target, IDS, MASK[:, 1:]), "loss_mask must have"),
        ((head, target, IDS, PADDED), "only 0 and 1"),
        ((head, target, IDS, MASK, 0), "steps must be"),
        ((head, target, [[1, 2, 3], [4]], MASK), "rows equally long"),
        ((head, target, np.where(MASK, IDS, -100), MASK), "token id -100"),
    ]:
        with refused(cause):
            head_loss(*arguments)
