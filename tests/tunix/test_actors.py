"""Each kind of actor is mirrored, and one that is not is refused."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma3.vision import SigLIPConfig
from tunix.models.llama3 import model as llama3
from tunix.models.qwen3 import model as qwen3

from eaglejax import EaglejaxError
from tests.tunix.actors import (
    ALPHA,
    PROMPTS,
    answers,
    config,
    gap,
    gemma,
    llama,
    qwen,
    rollout_of,
    shaken,
    tunix_sampler,
    with_lora,
)

BY_WIDTH = gemma3.QueryPreAttentionNormalisation.BY_ONE_OVER_SQRT_EMBED_DIM_DIV_NUM_HEADS
ACTORS = {
    "llama": llama,
    "tied qwen": partial(qwen, use_tied_embedding=True),
    "qwen with experts": partial(qwen, num_experts=4, num_experts_per_tok=2),
    "gemma": gemma,
    "gemma with one qkv": partial(
        gemma, num_layers=2, num_kv_heads=4, head_dim=16, query_pre_attn_norm=BY_WIDTH
    ),
}


@pytest.mark.parametrize("kind", [nnx.Param, nnx.LoRAParam], ids=["whole", "lora"])
@pytest.mark.parametrize("name", ACTORS)
def test_a_rollout_follows_its_actor_and_compiles_nothing_for_it(name, kind, compilations):
    actor = with_lora(ACTORS[name]()) if kind is nnx.LoRAParam else ACTORS[name]()
    rollout = rollout_of(actor)
    assert gap(actor, rollout, rollout.generate(PROMPTS, config())) < 1e-4

    shaken(actor, kind, seed=1, size=0.05)
    assert gap(actor, rollout, rollout.generate(PROMPTS, config())) > 0.05
    compilations.clear()
    rollout.update_params(nnx.state(actor, kind), (kind,))
    out = rollout.generate(PROMPTS, config())
    assert compilations == []
    assert gap(actor, rollout, out) < 1e-4

    greedy = config(top_p=None, return_logprobs=False)
    expected = tunix_sampler(actor).generate(PROMPTS, greedy)
    assert answers(rollout.generate(PROMPTS, greedy)) == answers(expected)


def test_the_trainer_may_donate_the_actors_weights():
    actor, twin = with_lora(llama()), with_lora(llama())
    rollout = rollout_of(actor)
    for weight in jax.tree.leaves(nnx.state(actor)):
        weight.delete()
    assert gap(twin, rollout, rollout.generate(PROMPTS, config())) < 1e-4


def test_rope_is_the_one_that_the_actor_uses(monkeypatch, caplog):
    rollout_of(llama())
    assert "ignores its rope_theta of 500000; like it, rollouts use 1000000" in caplog.text

    caplog.clear()
    monkeypatch.setattr(llama3, "apply_rope", partial(llama3.apply_rope, rope_theta=100))
    actor = llama(rope_theta=100)
    rollout = rollout_of(actor)
    assert gap(actor, rollout, rollout.generate(PROMPTS, config())) < 1e-4
    assert "rope_theta" not in caplog.text
    with pytest.raises(EaglejaxError, match="differ from the actor's"):
        rollout_of(llama(rope_theta=110))


class Capped(llama3.Llama3):
    def __call__(self, tokens, positions, cache, attention_mask):
        logits, cache = super().__call__(tokens, positions, cache, attention_mask)
        return 20 * jnp.tanh(logits / 20), cache


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_actor_that_computes_something_else_is_refused(dtype):
    actor = llama(Capped)
    nnx.update(actor, jax.tree.map(lambda weight: weight.astype(dtype), nnx.state(actor)))
    with pytest.raises(EaglejaxError, match=r"differ from the actor's .* computes something"):
        rollout_of(actor)


def test_a_wrong_alpha_is_refused_although_the_adapter_is_still_zero():
    actor = with_lora(qwen(), ".*q_proj")
    with pytest.raises(EaglejaxError, match=r"its LoRA alpha is not 6\.3"):
        rollout_of(actor, lora_alpha=6.3)
    rollout_of(actor, lora_alpha=ALPHA)
    assert not actor.layers[0].attn.q_proj.w_lora_b[...].any(), "the probe changed the actor"


def test_an_alpha_that_cannot_be_read_is_asked_for(monkeypatch):
    actor = with_lora(qwen())
    monkeypatch.delattr(type(actor), "_qwix_provider")
    with pytest.raises(EaglejaxError, match=r"partial\(Rollout, lora_alpha="):
        rollout_of(actor)


def test_an_adapter_too_small_for_bfloat16_weights_still_counts():
    """Summed into these weights, it would change a few of them, and each by far too much."""
    actor = with_lora(qwen(param_dtype=jnp.bfloat16))
    rollout = rollout_of(actor)
    out = rollout.generate(PROMPTS, config())
    shaken(actor, nnx.LoRAParam, size=3e-5)
    stale = gap(actor, rollout, out)
    rollout.update_params(nnx.state(actor, nnx.LoRAParam))
    assert gap(actor, rollout, rollout.generate(PROMPTS, config())) < stale / 20


@pytest.mark.parametrize("data_type", [None, jnp.bfloat16])
def test_a_bfloat16_actor_agrees_up_to_its_rounding(data_type):
    sixteen = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    actor = shaken(with_lora(qwen(**sixteen)), nnx.LoRAParam, size=0.05)
    rollout = rollout_of(actor, config(data_type=data_type))
    out = rollout.generate(PROMPTS, config())
    assert gap(actor, rollout, out) < 0.15
    exact = shaken(with_lora(qwen(param_dtype=jnp.bfloat16)), nnx.LoRAParam, size=0.05)
    assert (gap(exact, rollout, out) < 1e-4) == (data_type is None), "a CPU's default is float32"


def test_options_that_change_no_result_are_accepted():
    remat = qwen3.RematConfig.DECODER
    rollout_of(qwen(use_flash_attention=True, remat_config=remat))
    sizes = {"width": 8, "depth": 1, "mlp_dim": 8, "num_heads": 2}
    rollout_of(gemma(num_layers=1, vision_config=SigLIPConfig(**sizes)))


def broken():
    actor = qwen()
    actor.final_norm.w[...] *= np.nan
    return actor


def misdescribed():
    actor = qwen()
    actor.config.hidden_dim = 64
    return actor


@pytest.mark.parametrize(
    ("actor", "message"),
    [
        (lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)), "Llama3, Qwen3 or Gemma3, not a Linear"),
        (lambda: with_lora(qwen(), weight_qtype="nf4"), "takes unquantised weights"),
        (lambda: with_lora(qwen(use_tied_embedding=True), ".*"), "input_embedding_lora_a"),
        (misdescribed, "'layers.0.mlp.gate_proj.kernel' does not fit its config"),
        (broken, "not finite"),
    ],
)
def test_an_actor_that_cannot_be_mirrored_is_refused(actor, message):
    with pytest.raises(EaglejaxError, match=message):
        rollout_of(actor())


def test_bad_weights_are_refused_and_change_nothing():
    actor = qwen()
    rollout = rollout_of(actor)
    partial_state = nnx.state(shaken(qwen(), seed=1))
    del partial_state["final_norm"]
    for weights, message in [
        (partial_state, "'final_norm.w' is missing"),
        (nnx.state(qwen(hidden_dim=64)), r"has shape \[64, 32\], expected \[48, 32\]"),
        (nnx.state(with_lora(qwen())), "_lora_a' of shape .* is not part of this model"),
        (actor, "must be an nnx.State, not a Qwen3"),
    ]:
        with pytest.raises(EaglejaxError, match=message):
            rollout.update_params(weights)
    assert gap(actor, rollout, rollout.generate(PROMPTS, config())) < 1e-4
