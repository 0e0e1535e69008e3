"""Each variant with no golden case, from its folder through the real round, against the oracle.

Variants share cases, because each case costs a compilation.
"""

import numpy as np
import pytest

from eaglejax.checkpoint.load import load_target
from eaglejax.draft.loading.load import load_head
from tests.draft.head_folders import (
    AUX_KEY,
    biases,
    eagle1_tensors,
    eagle3_tensors,
    flat,
    modelopt,
    old_speculators,
    specforge,
    speculators,
)
from tests.draft.head_oracle import Variant, draft_chain
from tests.drafting import chain_logits
from tests.models.folders import VOCAB, WIDTH, layer_shapes, llama, without, write_folder

PROMPT = [3, 17, 9, 30, 1, 22, 8, 8, 39, 14, 5]
TARGET_CONFIG, TARGET_TENSORS = llama(layers=2)

CASES = {
    "EAGLE-3.1, wider than its target, with two aux states": (
        specforge(
            hidden_size=40,
            target_hidden_size=WIDTH,
            fc_norm=True,
            norm_output=True,
            rope_theta=50,
            **{AUX_KEY: [0, 2]},
        ),
        eagle3_tensors(
            width=40,
            states=2,
            extra={"embed_tokens.weight": (VOCAB, 40)}
            | {f"fc_norm.{i}.weight": (WIDTH,) for i in range(2)},
        ),
        Variant((0, 2), norm_output=True, theta=50),
    ),
    "two Qwen3 layers, one windowed, with speculators' norms and the target's output rows": (
        speculators(
            {
                "model_type": "qwen3",
                "num_hidden_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"],
                "sliding_window": 3,
            },
            norm_before_residual=True,
            norm_before_fc=True,
            norm_output=True,
            **{AUX_KEY: [0, 1, 2]},
        ),
        without(
            eagle3_tensors(
                "layers.0",
                extra=layer_shapes("layers.1")
                | {"input_norm.weight": (3 * WIDTH,)}
                | {f"layers.{i}.self_attn.{x}_norm.weight": (8,) for i in (0, 1) for x in "qk"},
            ),
            "lm_head.weight",
        ),
        Variant((0, 1, 2), norm_before_residual=True, norm_output=True, windows=(3, None)),
    ),
    "every bias, one aux state, scaled RoPE and the target's output layer": (
        specforge(
            bias=True,
            attention_bias=True,
            mlp_bias=True,
            draft_vocab_size=None,
            rope_scaling={"type": "linear", "factor": 4, "rope_theta": 200},
            eagle_config={AUX_KEY: [0]},
        ),
        without(
            eagle3_tensors(
                states=1,
                reduced=False,
                extra=biases(layer_shapes("midlayer"), "proj") | {"fc.bias": (WIDTH,)},
            ),
            "lm_head.weight",
        ),
        Variant((1,), theta=200, position_scale=1 / 4),
    ),
    "no aux states, no final norm and a full vocabulary": (
        modelopt({"use_aux_hidden_state": False, "use_last_layernorm": False}, draft_vocab_size=40),
        without(eagle3_tensors("layers.0", reduced=False), "fc.weight", "norm.weight"),
        Variant(),
    ),
    "EAGLE-1 with two layers and no bias": (
        flat("LlamaForCausalLM", bias=False, num_hidden_layers=2),
        eagle1_tensors(extra=layer_shapes("layers.1")),
        Variant(),
    ),
    "HASS": (
        old_speculators(layernorms=True, fusion_bias=True),
        eagle1_tensors(
            "transformer",
            "fusion_fc",
            extra=dict.fromkeys(
                [
                    "fusion_fc.bias",
                    "embedding_layernorm.weight",
                    "transformer.input_layernorm.weight",
                    "pre_lm_head_layernorm.weight",
                ],
                (WIDTH,),
            ),
        ),
        Variant(),
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("target"), TARGET_CONFIG, TARGET_TENSORS)
    return load_target(folder, "float32")


@pytest.mark.parametrize("case", CASES)
def test_draft_logits_match_the_oracle(case, target, tmp_path):
    config, tensors, variant = CASES[case]
    head = load_head(write_folder(tmp_path, config, tensors), target)
    first, drafts, logits = chain_logits(target, head, PROMPT, depth=4)
    expected = draft_chain(TARGET_TENSORS, tensors, variant, PROMPT, depth=4)
    assert (first, drafts) == expected[:2]
    np.testing.assert_allclose(logits, expected[2], rtol=1e-4, atol=3e-4)
