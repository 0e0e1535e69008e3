"""What is read from the files of a head that drafts in one pass, and what is refused."""

import numpy as np
import pytest

from eaglejax import load_head, load_target, save
from eaglejax.draft.loading.load import config_from_json, read_head
from eaglejax.utils.json_config import JsonConfig
from tests.draft.block_cases import CASES, TARGET_CONFIG, TARGET_TENSORS, named
from tests.draft.block_folders import (
    DFLASH2_KEYS,
    FULL,
    SELECTOR,
    SLIDING,
    TABLES,
    block_tensors,
    deepspec,
    markov,
    parallel_eagle_tensors,
    speculators_block,
    z_lab,
)
from tests.draft.head_folders import eagle3_tensors, original
from tests.goldens import PARALLEL_CASES, golden
from tests.models.folders import assert_same, refused, without, write_folder
from tests.models.references import torch, transformers

MIXED = {"layer_types": [SLIDING, FULL], "sliding_window": 4}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return load_target(
        write_folder(tmp_path_factory.mktemp("target"), TARGET_CONFIG, TARGET_TENSORS)
    )


@pytest.fixture
def read(target, tmp_path):
    def read(config, tensors=None, **options):
        return load_head(
            write_folder(tmp_path, config, tensors or block_tensors()), target, **options
        )

    return read


@pytest.mark.parametrize(
    ("config", "causal"),
    [
        (z_lab(**MIXED), (True, False)),
        (z_lab(**MIXED, is_causal=True), (True, True)),
        (z_lab({"causal": False}, **MIXED), (False, False)),
        (z_lab({"causal_head": False}, **MIXED), (True, False)),
        (speculators_block("dflash", MIXED), (True, False)),
        (speculators_block("dflash", MIXED, causal_head=True), (True, True)),
        (speculators_block("dflash", MIXED, sliding_window_non_causal=True), (False, False)),
    ],
)
def test_sliding_layers_are_causal_unless_the_config_says(read, config, causal):
    assert read(config).config.causal == causal


def test_a_dspark_projector_shifts_the_layout(read):
    tensors = block_tensors(extra=markov())
    assert read(z_lab({"projector_type": "dspark"}), tensors).config.longest_draft == 5
    assert read(z_lab(), tensors).config.longest_draft == 4


def test_tensors_alone_tell_the_kind_and_aux_layers_overrule_the_config(read):
    config = without(deepspec(), "architectures")
    head = read(config, block_tensors(extra=markov()), aux_layers=[0, 3])
    assert (head.config.title, head.config.aux_layers) == ("DSpark", (0, 3))


def test_a_tap_of_minus_one_is_the_embedding(read):
    assert read(deepspec(target_layer_ids=[-1, 1])).config.aux_layers == (0, 2)


@pytest.mark.parametrize(
    "key", ["input_embedding_scale", "output_multiplier", "final_logit_softcapping"]
)
def test_p_eagle_refuses_scales_and_ignores_the_originals_stray_bias(read, key):
    config = original(mask_token_id=1, bias=True)
    assert read(config | {key: None}, parallel_eagle_tensors()).fc.bias is None
    with refused(key):
        read(config | {key: 2.0}, parallel_eagle_tensors())


@pytest.mark.parametrize(
    ("config", "extra", "scale"),
    [
        (z_lab(), {}, None),
        (z_lab({"input_embedding_scale": 1.0}), {}, 1),
        (z_lab(), TABLES, 1),
        (speculators_block("dflash"), {}, 1),
    ],
)
def test_only_z_labs_heads_embed_as_a_gemma_target_does(tmp_path, config, extra, scale):
    sizes = without(TARGET_CONFIG, "model_type", "architectures")
    gemma = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**sizes))
    gemma.save_pretrained(tmp_path / "target")
    target, tensors = load_target(tmp_path / "target", "float32"), block_tensors(extra=extra)
    head = load_head(write_folder(tmp_path / "head", config, tensors), target)
    ids, module = np.array([3, 39]), gemma.get_input_embeddings().requires_grad_(False)
    table = tensors.get("embed_tokens.weight", module.weight.numpy())
    expected = module(torch.tensor(ids)) if scale is None else table[ids] * scale
    np.testing.assert_allclose(head.embed(target, ids), expected, rtol=1e-6)


def test_with_no_taps_stated_they_are_spread_over_the_target():
    target, config = golden().target.config, z_lab({"target_layer_ids": None}, num_hidden_layers=3)
    sized = JsonConfig(
        config | {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size}
    )
    assert config_from_json(sized, target).aux_layers == (2, 5, 8)  # of ten layers


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (z_lab({"use_swa": True}), "'use_swa'"),
        (z_lab({"attention_sink_bias": True}), "'attention_sink_bias'"),
        (z_lab({"attention_value_scale": 0.6}), "'attention_value_scale'"),
        (z_lab({"use_aux_hidden_state": False}), "'use_aux_hidden_state'"),
        (z_lab({"causal_head": True}, is_causal=False), "'is_causal' and 'causal_head' disagree"),
        (z_lab({"target_layer_ids": [-2, 0]}), "integers from -1"),
        (z_lab(is_neox_style=False), "'is_neox_style'"),
        (z_lab({"projector_type": "domino"}), "Domino"),
        (z_lab({"projector_type": "other"}), "'projector_type'"),
        (deepspec(markov_head_type="rnn"), "'markov_head_type'"),
        (deepspec(architectures=["Gemma4DSparkModel"]), "Gemma4DSparkModel"),
        (speculators_block("xpress"), "XPress"),
        (deepspec(target_layer_ids=[0, 2]), "cannot name the last layer"),
        (z_lab({"target_layer_ids": [0, 3]}), "out of range"),
        (z_lab({"target_layer_ids": [0]}), "reads 2 target states"),
        (z_lab(num_target_layers=36), "layer count of 36, not 3"),
        (z_lab({"mask_token_id": None}), "'mask_token_id' is missing"),
        (z_lab({"mask_token_id": 40}), "outside the vocabulary"),
        (z_lab(block_size=1), "'block_size' must be from 2 to 64"),
        (z_lab(block_size=10**9), "'block_size' must be from 2 to 64"),
        (z_lab(num_hidden_layers=3), "'layers.2."),
        (deepspec(markov_rank=8), "markov_w1.weight' is missing"),
        (z_lab(DFLASH2_KEYS | {"conv_kernel_size": None}), "_codebook' is missing"),
        (z_lab(DFLASH2_KEYS | {"conv_group_size": 5}), "'conv_group_size' must divide"),
        (z_lab(DFLASH2_KEYS | {"selector_top_k": 41}), "'selector_top_k' exceeds"),
        (z_lab(DFLASH2_KEYS, markov_rank=4), "both a Markov head and a candidate selector"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, config, cause):
    with refused(cause):
        read(config)


def test_a_lost_tensor_key_or_mask_embedding_is_named(read, tmp_path):
    with refused("'hidden_norm.weight' is missing"):
        read(z_lab(), without(block_tensors(), "hidden_norm.weight"))
    with refused("'selector_rank' is missing"):
        read(z_lab(), block_tensors(extra=SELECTOR))
    with refused("'mask_token_id' is missing"):
        read(original(), parallel_eagle_tensors())
    with refused("'mask_hidden' is missing"):
        read(original(parallel_drafting=True, ptd_token_id=1), eagle3_tensors())
    (tmp_path / "mask_embedding.pt").touch()
    with refused("'mask_embedding.pt'"):
        read(z_lab())


@pytest.mark.parametrize("name", ["DFlash with scales", "DFlash 2", "P-EAGLE"])
def test_a_save_reads_back_whole_and_rounding_keeps_what_is_no_matrix(name, target, read, tmp_path):
    case = named(name)
    head = read(case.config, case.tensors)
    save(head, tmp_path / "saved")
    assert_same(load_head(tmp_path / "saved", target), head)
    rounded = load_head(tmp_path, target, quantization="int8")
    if conv := getattr(rounded.layers[0], "mlp_conv", None):
        np.testing.assert_array_equal(
            conv.base_kernel[...], case.tensors["layers.0.mlp_conv.base_kernel"]
        )


def test_the_reading_names_the_kind_and_the_dialect(target, tmp_path):
    readings = [
        read_head(golden(name).folder / "head", golden(name).target)[1] for name in PARALLEL_CASES
    ]
    assert [
        f"{each.kind}-{each.dialect}".lower().replace(" ", "").replace("p-", "p")
        for each in readings
    ] == PARALLEL_CASES
    reading = read_head(next(iter(CASES.values())).write(tmp_path)[1], target)[1]
    assert "layers [1] and the target's final state, borrows embedding and output layer" in str(
        reading
    )
