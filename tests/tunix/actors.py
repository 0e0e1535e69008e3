"""Tiny tunix actors, and what tunix itself says of them."""

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3
from tunix.models.qwen3 import model as qwen3
from tunix.rl.common import compute_per_token_logps
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from eaglejax.tunix import Rollout

ALPHABET = "_^$abcdefghijklmnopqrstuvwxyz .,"
PROMPTS = ["the cat sat", "a", "one, two$one, two$one", "the cat sat"]
SIZES = {"embed_dim": 32, "hidden_dim": 48, "num_heads": 4, "head_dim": 8, "num_kv_heads": 2}
MATRICES = ".*(_proj|_einsum|lm_head|router)"
ALPHA = 6.0


class Letters:
    """A token a letter. Like SmolLM2's tokenizer, it pads with the token that ends a turn."""

    def encode(self, text):
        return [ALPHABET.index(letter) for letter in text]

    def decode(self, ids):
        return "".join(ALPHABET[token] for token in ids)

    def pad_id(self):
        return self.eos_id()

    def bos_id(self):
        return ALPHABET.index("^")

    def eos_id(self):
        return ALPHABET.index("$")


class PaddedApart(Letters):
    """For tunix's own sampler, which would hide any pad token that the model wrote."""

    def pad_id(self):
        return -1


def llama(model=llama3.Llama3, **changes):
    stated = {"num_layers": 2, "vocab_size": 32, "rope_theta": 500_000, "norm_eps": 1e-5}
    return shaken(model(llama3.ModelConfig(**SIZES | stated | changes), rngs=nnx.Rngs(0)))


def qwen(**changes):
    stated = {"num_layers": 2, "vocab_size": 32, "rope_theta": 1_000_000, "norm_eps": 1e-6}
    return shaken(qwen3.Qwen3(qwen3.ModelConfig(**SIZES | stated | changes), rngs=nnx.Rngs(0)))


def gemma(**changes):
    """Its sixth layer is the first with no window."""
    stated = {
        "num_layers": 6,
        "num_embed": 32,
        "sliding_window_size": 8,
        "global_base_frequency": 1_000_000,
        "global_scale_factor": 8.0,
        "param_dtype": jnp.float32,
    }
    return shaken(gemma3.Gemma3(gemma3.ModelConfig(**SIZES | stated | changes), rngs=nnx.Rngs(0)))


def shaken(actor, kind=nnx.Param, seed=0, size=0.15):
    """Tunix starts MLPs, Gemma's norms and LoRA's B at zero, where a mistake would not show."""
    random = np.random.default_rng(seed)
    state = nnx.state(actor, kind)
    moved = jax.tree.map(lambda x: x + random.normal(0, size, x.shape).astype(x.dtype), state)
    nnx.update(actor, moved)
    return actor


def with_lora(actor, modules=MATRICES, **rule):
    provider = qwix.LoraProvider(module_path=modules, **{"rank": 4, "alpha": ALPHA} | rule)
    return qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(1))


def mesh_of(fsdp=1, tp=1, first=0):
    return Mesh(np.reshape(jax.devices()[first : first + fsdp * tp], (fsdp, tp)), ("fsdp", "tp"))


def sharded(actor, mesh):
    state = nnx.state(actor)
    places = jax.tree.map(lambda spec: NamedSharding(mesh, spec), nnx.get_partition_spec(state))
    nnx.update(actor, jax.device_put(state, places))
    return actor


def config(**changes):
    stated = {"max_tokens_to_generate": 24, "max_prompt_length": 32, "return_logprobs": True}
    return RolloutConfig(**stated | {"temperature": 0.7} | changes)


def rollout_of(actor, rollout_config=None, mesh=None, **options):
    return Rollout(
        rollout_actor=actor,
        tokenizer=TokenizerAdapter(Letters()),
        mesh=mesh or mesh_of(),
        rollout_config=rollout_config or config(),
        **options,
    )


def tunix_sampler(actor):
    sizes = actor.config
    cache = CacheConfig(128, sizes.num_layers, sizes.num_kv_heads, sizes.head_dim)
    return VanillaRollout(actor, TokenizerAdapter(PaddedApart()), cache)


def answer_table(rollout, out, width=24):
    """As the learner pads them."""
    pad = {"constant_values": rollout.pad_id()}
    return np.stack([np.pad(row, (0, width - len(row)), **pad) for row in out.tokens])


def trainer_logprobs(actor, rollout, out, temperature=0.7):
    """What the trainer's loss makes of a rollout, cut to each answer's length."""
    tokens = out.left_padded_prompt_tokens, answer_table(rollout, out)
    ids = rollout.pad_id(), rollout.eos_id()
    table = compute_per_token_logps(*nnx.split(actor), *tokens, *ids, temperature=temperature)
    assert np.isfinite(table).all(), "masking would not hide a NaN in the padding"
    return [row[: len(answer)] for row, answer in zip(np.array(table), out.tokens, strict=True)]


def gap(actor, rollout, out, temperature=0.7):
    """The largest difference between a rollout's log-probabilities and the trainer's."""
    expected = trainer_logprobs(actor, rollout, out, temperature)
    return np.abs(np.concatenate(out.logprobs) - np.concatenate(expected)).max()


def answers(out):
    return [row.tolist() for row in out.tokens]
