"""Tiny random models of each family, made by Transformers."""

import json

import jax
import numpy as np
import pytest

import eaglejax

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCAB, WINDOW = 64, 5
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
FULL, SLIDING = "full_attention", "sliding_attention"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
ORIGINAL = {"original_max_position_embeddings": 32}
EXPERTS = {"moe_intermediate_size": 12, "num_experts_per_tok": 3, "head_dim": 16}
GEMMA = {"head_dim": 8, "sliding_window": WINDOW, "layer_types": [SLIDING, FULL]}
GEMMA4 = GEMMA | {"global_head_dim": 16, "final_logit_softcapping": 3.0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "n_routed_experts": 8,
    "moe_intermediate_size": 12,
    "num_experts_per_tok": 2,
}
RECURRENT = {
    "layer_types": ["linear_attention", FULL],
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
GATED_EXPERTS = EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 20}
CASES = {
    "llama-biases-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 16},
    ),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL | {"rope_theta": 500.0}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "yarn": ("llama", {"rope_parameters": YARN | ORIGINAL}),
    "yarn-tuned": (
        "llama",
        {
            "rope_parameters": YARN
            | ORIGINAL
            | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}
            | {"mscale": 2.0, "mscale_all_dim": 0.5}
        },
    ),
    "qwen2": ("qwen2", {"rms_norm_eps": 1e-2}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3-biases-yarn": (
        "qwen3",
        {"attention_bias": True, "rope_parameters": YARN | ORIGINAL | {"attention_factor": 1.5}},
    ),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 16}),
    "qwen3-moe": (
        "qwen3_moe",
        EXPERTS
        | {"num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [1]}
        | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2},
    ),
    "qwen3-moe-unnormalised": ("qwen3_moe", EXPERTS | {"num_experts": 5, "decoder_sparse_step": 2}),
    "glm": (
        "glm4_moe",
        EXPERTS
        | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        | {"routed_scaling_factor": 2.5, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm-yarn": (
        "glm4_moe",
        EXPERTS
        | {"n_routed_experts": 4, "norm_topk_prob": False}
        | {"rope_parameters": YARN | ORIGINAL | {"partial_rotary_factor": 0.75}},
    ),
    "deepseek": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": 24, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
        | {"rope_parameters": YARN | ORIGINAL | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "deepseek-one-query-projection": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 2}
        | {"rope_interleave": False, "attention_bias": True, "rms_norm_eps": 1e-2},
    ),
    "glm-flash": ("glm4_moe_lite", LATENT | {"q_lora_rank": 24, "attention_bias": True}),
    "qwen3.5": ("qwen3_5_text", RECURRENT | {"tie_word_embeddings": True}),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        RECURRENT | GATED_EXPERTS | {"linear_conv_kernel_dim": 3, "attention_bias": True},
    ),
    "qwen3-next": (
        "qwen3_next",
        RECURRENT
        | GATED_EXPERTS
        | {"linear_num_key_heads": 2, "mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"query_pre_attn_scalar": 20}
        | {
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
                SLIDING: {"rope_type": "default", "rope_theta": 30.0},
            }
        },
    ),
    # The last two layers read the KV of layers 2 and 1.
    "gemma4-shared": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": VOCAB + 4},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 12, "hidden_size_per_layer_input": 0}
        | {"tie_word_embeddings": False},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES | {"attention_bias": True}),
}
TOKENS = np.random.default_rng(0).integers(0, VOCAB, (2, 48))


def reference_config(case):
    model_type, keys = CASES[case]
    fresh = json.loads(json.dumps(SHAPE | keys))  # Transformers writes into nested settings
    return transformers.AutoConfig.for_model(model_type, **fresh, eos_token_id=None)


def randomised(model):
    """Norm weights, scales and router biases too: constant ones would hide a swap."""
    torch.manual_seed(0)
    for name, weight in model.eval().requires_grad_(False).state_dict().items():
        is_gain = "norm" in name or "scal" in name
        if weight.is_floating_point():
            weight.uniform_(0.5, 1.5) if is_gain else weight.normal_(0, 0.2)
        if name.endswith("A_log"):  # or the state would forget within a token
            weight.uniform_(-4, 0)
    return model


def random_model(case):
    return randomised(transformers.AutoModelForCausalLM.from_config(reference_config(case)))


def reference_logits(model, tokens=TOKENS):
    return model(torch.tensor(np.asarray(tokens, np.int64)), use_cache=False).logits


PROMPTS, LENGTHS, NEW = np.int32(TOKENS[:, :12]), np.int32([12, 3]), 8 * WINDOW
TREE = {"num_speculative_tokens": 3, "eagle_topk": 2, "num_draft_tokens": 6}


FAMILIES = "mistral", "qwen3-moe", "glm", "gemma3", "gemma4-shared", "gemma4-moe"
RECURRENT_CASES = "qwen3.5", "qwen3.5-moe", "qwen3-next"
OWN_DRAFTERS = *RECURRENT_CASES, "deepseek", "glm-flash"


def sampled(cases, *usual):
    """As parameters, of which all but the `usual` are for the exhaustive run."""
    return [pytest.param(c, marks=() if c in usual else pytest.mark.exhaustive) for c in cases]


def decodings(*usual):
    """Every family, plain and with a tree. Each is a compile, so few are in the usual run."""
    return [
        pytest.param(case, way, marks=() if f"{case} {way}" in usual else pytest.mark.exhaustive)
        for case in (*FAMILIES, *RECURRENT_CASES)
        for way in ("plain", "tree")
    ]


def decode(target, head):
    """One greedy row, and one so hot that even a random head, which shares its noise, is right."""
    return eaglejax.generate(
        target, head, PROMPTS, LENGTHS, key=jax.random.key(0), max_new_tokens=NEW,
        temperature=np.float32([0, 3]), speculative_config=head and TREE,
    )  # fmt: skip


def assert_decoded_as(model, out, way):
    """A random model may repeat itself, so its tokens alone would say little."""
    out = jax.device_get(out)
    assert list(out.lengths) == [NEW, NEW]
    assert (out.rounds[1] < NEW - 5) == (way == "tree")
    for row, length in enumerate(LENGTHS):
        text = np.concatenate([PROMPTS[row, :length], out.tokens[row]])
        expected = reference_logits(model, text[None])[0, length - 1 : -1].log_softmax(-1).numpy()
        chosen = expected[np.arange(NEW), out.tokens[row]]
        np.testing.assert_allclose(out.logprobs[row], chosen, atol=2e-4)
        if row == 0:
            np.testing.assert_array_equal(out.tokens[row], expected.argmax(-1))
