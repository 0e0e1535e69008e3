"""Adapters that PEFT wrote, against PEFT's own unmerged model. `make test-peft` runs this."""

import json

import jax
import numpy as np
import peft
import pytest

from eaglejax import LLM, SamplingParams, load_target
from tests.models.folders import refused
from tests.models.references import (
    TOKENS,
    VOCAB,
    random_model,
    reference_logits,
    torch,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")  # advice on tied tables

TABLES, TIED = ["embed_tokens", "lm_head"], "llama-biases-tied"
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\.mlp\..*": 3}}
CASES = {
    "plain": ("llama3", {}),
    "patterns": ("qwen2", PATTERNS | {"use_rslora": True}),
    "some layers": ("mistral", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
    "dora": ("qwen3", {"use_dora": True}),
    "biases": (TIED, {"bias": "all", "lora_bias": True}),
    "tables": ("llama3", {"target_modules": TABLES}),
    "dora on tables": ("llama3", {"target_modules": TABLES, "use_dora": True}),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied output": (TIED, {"target_modules": ["lm_head"]}),
    "kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole modules": ("llama3", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "whole tied embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "whole and kept tied": (
        TIED,
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "added tokens": (TIED, {}),
    "added tokens, trained": ("llama3", {"modules_to_save": TABLES}),
    "scaled embedding": ("gemma3", {"target_modules": ["embed_tokens", "q_proj"]}),
    "shared kv": ("gemma4-shared", {}),
    "beside experts": ("glm", {"target_modules": ["q_proj", "o_proj"]}),
    "orthogonal start": ("llama3", {"init_lora_weights": "orthogonal"}),
}

logits_of = jax.jit(lambda target: target(TOKENS))


def trained(base, folder, vocab=None, **keys):
    """Saved, and then loaded as its user would."""

    def fresh():
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
        model.resize_token_embeddings(vocab, mean_resizing=False)
        return model

    keys = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | keys
    model = peft.get_peft_model(fresh(), peft.LoraConfig(task_type="CAUSAL_LM", **keys))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * 0.5 * weight.shape[-1] ** -0.5 / 4
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(fresh(), folder).requires_grad_(False)


@pytest.mark.parametrize("name", CASES)
def test_logits_match(name, tmp_path):
    case, keys = CASES[name]
    (base := random_model(case)).save_pretrained(tmp_path / "base")
    vocab = VOCAB + 3 if name.startswith("added tokens") else None
    expected = reference_logits(trained(tmp_path / "base", tmp_path / "lora", vocab, **keys))
    assert np.abs(expected.numpy()[..., :VOCAB] - reference_logits(base).numpy()).max() > 0.01
    np.testing.assert_allclose(logits_of(load_target(tmp_path / "lora")), expected, atol=2e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"target_modules": ["q_proj", "proj", "mlp.down_proj"]},
        {"target_modules": r".*\.1\..*_proj|lm_head"},
        {"target_modules": "all-linear"},
        {"exclude_modules": ["v_proj", "lm_head"]},
        {"exclude_modules": r".*\.mlp\..*"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"target_modules": ["model.layers.0.mlp.up_proj", "k_proj"], "layers_to_transform": [1]},
    ],
)
def test_a_config_that_targets_less_than_its_file_holds(keys, tmp_path):
    base, lora = tmp_path / "base", tmp_path / "lora"
    random_model("llama3").save_pretrained(base)
    every = [*TABLES, *(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))]
    whole = reference_logits(trained(base, lora, target_modules=every))
    config = json.loads((lora / "adapter_config.json").read_text())
    (lora / "adapter_config.json").write_text(json.dumps(config | keys))
    fresh = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    expected = reference_logits(peft.PeftModel.from_pretrained(fresh, lora).requires_grad_(False))
    assert (expected - whole).abs().max() > 0.01
    np.testing.assert_allclose(logits_of(load_target(lora)), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("case", "keys", "cause"),
    [
        ("llama3", {"init_lora_weights": "pissa"}, "'pissa'"),
        ("llama3", {"trainable_token_indices": [0]}, "'trainable_token_indices'"),
        ("qwen3-moe", {"target_parameters": ["experts.down_proj"]}, "'target_parameters'"),
    ],
)
def test_what_cannot_be_merged_is_refused(case, keys, cause, tmp_path):
    random_model(case).save_pretrained(tmp_path / "base")
    trained(tmp_path / "base", tmp_path / "lora", target_modules=["q_proj"], **keys)
    with refused(cause):
        load_target(tmp_path / "lora")


def test_smollm2_answers_as_in_peft(tmp_path):
    torch.manual_seed(0)
    model = trained("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path)
    with LLM(tmp_path) as llm:
        messages = [{"role": "user", "content": "Why is the sky blue?"}]
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=24, logprobs=0))
    out = result.outputs[0]
    logits = reference_logits(model, [[*result.prompt_token_ids, *out.token_ids]])[0]
    best = logits[len(result.prompt_token_ids) - 1 : -1].log_softmax(-1).max(-1)
    assert list(out.token_ids) == best.indices.tolist()
    ours = [each[token].logprob for each, token in zip(out.logprobs, out.token_ids, strict=True)]
    np.testing.assert_allclose(ours, best.values, atol=1e-3)
