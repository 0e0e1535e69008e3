"""Exported block heads, run by the speculators package. `make test-speculators` runs this."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.dflash import core

from eaglejax import load_head, load_target
from eaglejax.draft.registry import build_head
from eaglejax.train.export.formats import export_head
from eaglejax.train.job import choose_layout
from eaglejax.train.methods import METHODS
from eaglejax.train.methods.recipe import HeadSizes
from tests.drafting import Stepper, chain
from tests.goldens import GOLDEN

TARGET = GOLDEN / "targets/qwen3"


def upstream_logits(folder, target, text, drafts, monkeypatch):
    """Its training pass, with one anchor: the last token of `text`."""
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "sdpa"
    model = SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32).eval()
    anchor, tokens = len(text) - 1, np.int32([[*text, *drafts]])
    monkeypatch.setattr(
        core, "select_anchors", lambda *_: (torch.tensor([anchor]), torch.tensor([True]))
    )
    states = target.states(tokens)
    features = torch.tensor(np.asarray(states.features(config.aux_hidden_state_layer_ids)))
    ids, last = torch.tensor(tokens).long(), torch.tensor(np.asarray(states.entering[-1]))
    with torch.no_grad():
        hidden, logits, *_ = model._backbone_forward(
            features, ids, torch.ones_like(ids), last, 0 * ids, max_anchors=1
        )
        if markov := getattr(model, "markov_head", None):
            logits += markov.block_bias(prev_token_ids=ids[:, anchor:-1], hidden_states=hidden)
    return logits[0, -len(drafts) :].numpy()


def assert_equal_logits(folder, target, prompt, monkeypatch):
    head = load_head(folder, target)
    stepper = Stepper(target, head, prompt, chain(head.config.longest_draft))
    tree, ours = stepper.propose()
    theirs = upstream_logits(folder, target, stepper.tokens, tree.tokens[0, 1:], monkeypatch)
    np.testing.assert_allclose(np.concatenate(ours), theirs, atol=2e-4)


@pytest.mark.parametrize("drafted", [64, 96])
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_an_export_gives_the_same_draft_logits(method, drafted, tmp_path, monkeypatch):
    target, random = load_target(TARGET, "float32"), np.random.default_rng(0)
    config = METHODS[method](
        target.config, "float32", HeadSizes(layers=2, draft_vocab_size=drafted)
    )

    def disturb(weight):
        is_offsets = weight.dtype == jnp.int32
        return (
            jnp.arange(len(weight)) // 2
            if is_offsets
            else weight * random.uniform(0.5, 1.5, weight.shape)
        )

    head = jax.tree.map(disturb, build_head(config, nnx.Rngs(0)))
    verifier = {"name_or_path": str(TARGET), "architectures": ["Qwen3ForCausalLM"]}
    export_head(
        head, target, tmp_path, choose_layout("speculators", config, target.config), verifier
    )
    assert_equal_logits(tmp_path, target, random.integers(0, 95, 20).tolist(), monkeypatch)
