"""Training must see what the decoder sees, or the head learns the wrong thing in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.draft.eagle.unroll import unroll
from eaglejax.draft.loading.load import load_head
from eaglejax.models.config import FINAL_STATE
from eaglejax.train.data.corpus import Conversation, LaneShape, pack
from eaglejax.train.export.formats import export_head
from eaglejax.train.init import new_head
from eaglejax.train.loss import count_accepted, draft_loss
from eaglejax.train.methods.eagle import head_config
from eaglejax.train.methods.recipe import HeadSizes, Sample
from tests.drafting import chain_logits, draft_logits
from tests.tiny import tiny_head, tiny_layer, tiny_target

DEPTH = 3
LANE = LaneShape(length=40, rows=24)


@pytest.fixture(scope="module")
def target():
    return tiny_target(layers=8)


@pytest.fixture(scope="module")
def head(target):
    """Every weight is distinct, norms too, and survives the export's rounding."""
    vocabulary = np.arange(32)[np.arange(32) % 4 != 1]
    config = head_config(target.config, "float32", HeadSizes(draft_vocab_size=len(vocabulary)))
    random = np.random.default_rng(0)

    def disturb(weight):
        if weight.dtype == jnp.int32:
            return weight
        scaled = np.asarray(weight) * random.uniform(0.5, 1.5, weight.shape)
        return jnp.asarray(scaled.astype(jnp.bfloat16).astype(np.float32))

    return jax.tree.map(disturb, new_head(config, target, vocabulary, Sample(np.arange(32), None)))


@jax.jit(static_argnames="aux_layers")
def features(target, tokens, aux_layers):
    return target.states(tokens[None]).features(aux_layers)[0]


def conversation(target, head, tokens, prompt_length):
    tokens = np.int32(tokens)
    states = features(
        target, np.pad(tokens, (0, LANE.length - len(tokens))), head.config.aux_layers
    )
    return Conversation(tokens, np.asarray(states)[: len(tokens)], prompt_length)


def test_the_unroll_gives_the_exported_heads_draft_logits(target, head, tmp_path):
    export_head(head, target, tmp_path, "specforge", {})
    loaded = load_head(tmp_path, target)
    prompt = [3, 1, 4, 1, 5, 9, 2, 6, 5]
    first, drafts, decoded = chain_logits(target, loaded, prompt, DEPTH)

    stranger = conversation(target, head, range(10, 20), prompt_length=5)
    drafted = conversation(target, head, [*prompt, first, *drafts], len(prompt))
    batch = pack([[stranger, drafted]], LANE)
    row = batch.rows[0].tolist().index(len(stranger.tokens) + len(prompt) - 1)
    states = jax.jit(unroll, static_argnames="steps")(head, target, batch, DEPTH)

    assert loaded.config == head.config
    trained = [draft_logits(head, target, state[0, row]) for state in states]
    np.testing.assert_allclose(trained, decoded, atol=1e-4)
    accepted, _ = jax.jit(count_accepted, static_argnames="steps")(head, target, batch, DEPTH)
    assert accepted[-1] == 1  # the text is the head's own chain


@pytest.mark.exhaustive
def test_the_unroll_serves_eagle_1_with_two_layers_and_a_window(target):
    layers = (tiny_layer(window=4), tiny_layer())
    head = tiny_head(target, method="eagle", layers=layers, aux_layers=(FINAL_STATE,))
    prompt = [3, 1, 4, 1, 5, 9, 2, 6, 5]
    first, drafts, decoded = chain_logits(target, head, prompt, DEPTH)
    batch = pack([[conversation(target, head, [*prompt, first, *drafts], len(prompt))]], LANE)
    states = jax.jit(unroll, static_argnames="steps")(head, target, batch, DEPTH)
    row = batch.rows[0].tolist().index(len(prompt) - 1)
    np.testing.assert_allclose(
        [draft_logits(head, target, s[0, row]) for s in states], decoded, atol=1e-4
    )


def test_packing_leaves_the_loss_as_it_was(target, head):
    one = conversation(target, head, range(10, 22), prompt_length=5)
    other = conversation(target, head, range(30, 18, -1), prompt_length=5)
    loss = jax.jit(draft_loss, static_argnames="steps")
    together = loss(head, target, pack([[one, other], []], LANE), DEPTH)
    apart = loss(head, target, pack([[one], [other]], LANE), DEPTH)
    np.testing.assert_allclose(together, apart, rtol=1e-5)
