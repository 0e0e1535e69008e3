"""Faults here leave the text right and cost only speed, so these look at drafts and draft KV."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax import load_head
from eaglejax.config import TreeShape
from eaglejax.models.attention import attend_causally
from tests import oracle
from tests.drafting import Stepper, draft_logits, eagle2, paths_of
from tests.goldens import golden

TREE = TreeShape(depth=4, width=3, size=14)


@jax.jit
def _dense_head(target, head, tokens, states):
    """The head over a whole sequence, with no cache. Finite `states` replace the target's."""
    features = target.states(tokens[None]).features(head.config.aux_layers)
    inputs = jnp.where(jnp.isnan(states), head.read_target(features)[0], states)
    embedded = head.embed(target, jnp.roll(tokens, -1))
    out, _ = head.run(
        embedded[None], inputs[None], jnp.arange(len(tokens)), attend_causally, [None]
    )
    return out[0], draft_logits(head, target, out[0])


def path_logits(case, text, path):
    """The draft logits after `text` and then the drafted `path`."""
    tokens = np.pad(np.int32(text + path), (0, oracle.WIDTH - len(text + path)))
    states = np.full((oracle.WIDTH, case.head.config.hidden_size), np.nan, np.float32)
    for row in range(len(text) - 2, len(text) - 1 + len(path)):
        out, logits = _dense_head(case.target, case.head, tokens, states)
        states[row + 1] = out[row]
    return np.asarray(logits[row], np.float64)


@pytest.mark.parametrize(("temperature", "least"), [(0.0, 0.0), (0.8, 0.0), (0.8, 0.1)])
def test_the_tree_is_eagle2s_in_every_round(temperature, least):
    case, shape = golden(), replace(TREE, min_probability=least)
    stepper = Stepper(case.target, case.head, [24, 5, 80, 17, 91], shape, temperature, seed=3)
    for _ in range(5):
        text, (tree, _) = stepper.tokens, stepper.propose()
        logits, ids = partial(path_logits, case, text), np.asarray(case.head.target_ids)
        paths, _ = eagle2(logits, ids, len(text), shape, temperature, (0, 3))
        assert paths_of(tree) == paths
        accepted = stepper.verify(tree)
        truth = stepper.tokens[len(text) :]
        assert accepted == max(len(p) for p in [[], *paths] if p == truth[: len(p)])


def test_draft_kv_after_rejections_equals_a_fresh_prefill():
    case = golden()
    stepper = Stepper(case.target, case.head, [24, 5, 80, 17, 91], TREE)
    accepted = [stepper.verify(stepper.propose()[0]) for _ in range(6)]
    assert 0 < sum(accepted) < 6 * TREE.depth
    fresh = Stepper(case.target, case.head, stepper.tokens[:-1], TREE)
    assert fresh.tokens == stepper.tokens
    np.testing.assert_allclose(stepper.draft_kv(), fresh.draft_kv(), atol=2e-5, equal_nan=False)


def test_draft_kv_is_the_same_in_chunks_of_any_size():
    case, prompt = golden(), np.random.default_rng(0).integers(0, 96, 40).tolist()
    whole, *chunked = (Stepper(case.target, case.head, prompt, TREE, chunk=c) for c in (64, 16, 7))
    for stepper in chunked:
        np.testing.assert_allclose(stepper.draft_kv(), whole.draft_kv(), atol=2e-5, equal_nan=False)


def test_a_head_drafts_past_the_positions_that_its_config_states(tmp_path):
    case = golden()
    config = (case.folder / "head/config.json").read_text()
    assert "512" in config
    (tmp_path / "config.json").write_text(config.replace("512", "32"))
    (tmp_path / "pytorch_model.bin").write_bytes(
        (case.folder / "head/pytorch_model.bin").read_bytes()
    )
    prompt = np.random.default_rng(1).integers(0, 96, 100).tolist()
    stepper = Stepper(case.target, load_head(tmp_path, case.target), prompt, TREE)
    logits = stepper.propose()[1][0][0]
    np.testing.assert_allclose(logits, path_logits(case, stepper.tokens, []), atol=1e-4)
