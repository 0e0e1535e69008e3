"""Quantised heads of each kind, and multimodal targets."""

import jax
import numpy as np
import pytest

import eaglejax
from tests.draft.head_folders import (
    AUX_KEY,
    eagle1_tensors,
    eagle3_tensors,
    flat,
    modelopt,
    old_speculators,
    speculators,
)
from tests.models.folders import WIDTH, llama, random_tensors, without
from tests.quantised.packers import (
    assert_same_weights,
    awq,
    compressed,
    fp8,
    gptq,
    is_projection,
    write,
    write_both,
)
from tests.quantised.small import EXPERTS, mixture

INT4, TAPS = compressed("pack", 4, "group", 8), {AUX_KEY: [0, 1, 2]}
HEADS = {
    "eagle": (flat("LlamaForCausalLM", bias=False), eagle1_tensors(), gptq(4, 8, desc_act=True)),
    "old-speculators": (old_speculators(), eagle1_tensors("transformer", "fusion_fc"), awq(8)),
    "modelopt": (modelopt(TAPS), eagle3_tensors(), fp8()),
    "speculators": (speculators(**TAPS), eagle3_tensors("layers.0"), INT4),
}


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folders = write_both(tmp_path_factory.mktemp("target"), *llama(4), INT4, lambda module: INT4)
    return [eaglejax.load_target(folder, "float32") for folder in folders]


@pytest.mark.parametrize("name", HEADS)
def test_eagle_heads(name, targets, tmp_path):
    config, tensors, form = HEADS[name]
    folders = write_both(tmp_path, config, tensors, form, lambda module: form)
    head, plain = (eaglejax.load_head(folder, targets[1]) for folder in folders)
    assert head.config == plain.config
    assert len(assert_same_weights(head, plain)) == sum(x.ndim == 2 for x in tensors.values())


def test_a_config_that_was_copied_from_a_quantised_target_does_no_harm(targets, tmp_path):
    config, tensors, form = HEADS["modelopt"]
    folders = write_both(tmp_path, config, tensors, form, lambda module: None)
    assert not assert_same_weights(*(eaglejax.load_head(each, targets[0]) for each in folders))


def test_borrowed_output_rows_are_unpacked_so_that_they_can_be_trained(targets, tmp_path):
    config, tensors, _ = HEADS["speculators"]
    folder = write(tmp_path, config, without(tensors, "lm_head.weight"))
    packed = assert_same_weights(*(eaglejax.load_head(folder, target) for target in targets))
    assert not packed


def test_mtp_layers_in_a_quantised_checkpoint(tmp_path):
    config, tensors = mixture()
    config |= {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"]}
    config |= {"n_routed_experts": EXPERTS, "n_shared_experts": 0, "first_k_dense_replace": 0}
    config |= {"use_qk_norm": True, "num_nextn_predict_layers": 1}
    tensors |= random_tensors({"model.layers.0.mlp.gate.e_score_correction_bias": (EXPERTS,)})
    tensors |= {name.replace("layers.0", "layers.1"): each for name, each in tensors.items()}
    shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (WIDTH,))
    shapes |= {"eh_proj": (WIDTH, 2 * WIDTH), "shared_head.head": (40, WIDTH)}
    tensors |= random_tensors({f"model.layers.1.{k}.weight": v for k, v in shapes.items()})
    folders = write_both(tmp_path, config, tensors, INT4, lambda module: INT4)
    heads = (eaglejax.load_head(folder, eaglejax.load_target(folder)) for folder in folders)
    assert "layers.0.eh_proj.weight" in assert_same_weights(*heads)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_multimodal_checkpoints_other_parts_are_not_read(prefix, tmp_path):
    text, tensors = llama(1)
    norms = ("self_attn.q_norm", "self_attn.k_norm")
    shapes = dict.fromkeys(norms, (8,))
    shapes |= {f"{side}_feedforward_layernorm": (WIDTH,) for side in ("pre", "post")}
    tensors |= random_tensors({f"model.layers.0.{k}.weight": v for k, v in shapes.items()})
    tensors = {prefix + name[6:]: each for name, each in tensors.items() if "lm_head" not in name}
    tensors["vision_tower.fc.qweight"] = np.zeros(3, np.int32)
    config = {"model_type": "gemma3", "text_config": without(text, "model_type", "architectures")}
    folders = write_both(tmp_path, config, tensors, INT4)
    assert len(assert_same_weights(*map(eaglejax.load_target, folders))) == 7


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["assistant", "clustered", "three-layers"])
def test_quantised_mtp_pairs_draft_as_their_unpacked_weights_do(case, tmp_path):
    from tests.draft.mtp_references import CASES, read_folder
    from tests.models.references import decode

    kind, variant = CASES[case]
    reference, form = kind.write(tmp_path, variant), compressed("int", 8, "group", 4)

    def choose(module):
        return (is_projection(module) or module.endswith(("embed_tokens", "centroids"))) and form

    targets, heads = (
        write_both(tmp_path / f"both-{index}", *read_folder(folder), form, choose)
        for index, folder in enumerate((reference.target_folder, reference.head_folder))
    )
    outs = []
    for target_folder, head_folder in zip(targets, heads, strict=True):
        target = eaglejax.load_target(target_folder, "float32")
        outs.append(jax.device_get(decode(target, eaglejax.load_head(head_folder, target))))
    np.testing.assert_array_equal(outs[0].tokens, outs[1].tokens)
    np.testing.assert_array_equal(outs[0].rounds, outs[1].rounds)
