"""Every layout, against the weights that `packers` says it stands for."""

import logging

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16

import eaglejax
from eaglejax.models.repack import from_awq, from_gptq, signed_values, with_columns
from eaglejax.models.target import Target
from tests.models.folders import llama, without
from tests.quantised.packers import (
    assert_same_weights,
    awq,
    compressed,
    fp8,
    gptq,
    is_projection,
    quantised,
    words,
    write,
    write_both,
)

# The matrices have 16, 24 and 32 rows and columns, so blocks of 16 and 20 leave short ones.
FORMATS = {
    "fp8-tensor": fp8(),
    "fp8-tensor-inv": fp8(scale="weight_scale_inv", dtype=bfloat16),
    "fp8-channel": fp8(by=1),
    "fp8-short-blocks": fp8((20, 16), "weight_scale_inv"),
    "fp8-one-block": fp8((128, 128), "weight_scale_inv"),
    "ct-float-tensor": compressed("float", 8, "tensor"),
    "ct-float-block": compressed("float", 8, "block", [16, 20]),
    "ct-float-group": compressed("float", 8, "group", 8),
    "ct-int8-asymmetric": compressed("int", 8, "channel", symmetric=False),
    "ct-int8-group": compressed("int", 8, "group", 16),
    "ct-int4-unpacked": compressed("int", 4, "group", 8),
    "ct-pack4-asymmetric": compressed("pack", 4, "group", 16, symmetric=False),
    "ct-pack4-tensor": compressed("pack", 4, "tensor", symmetric=False),
    "ct-pack4-actorder": compressed("pack", 4, "group", 8, actorder="group"),
    "ct-pack8-channel": compressed("pack", 8, "channel", symmetric=False),
    "ct-pack8-group": compressed("pack", 8, "group", 8, actorder="weight"),
    "awq": awq(8),
    "awq-whole-row": awq(-1),
    "gptq4-short-desc-act": gptq(4, 16, desc_act=True),
    "gptq4-whole-row": gptq(4, -1, desc_act=True, sym=True),
    "gptq4-v2": gptq(4, 8, version="gptq_v2"),
    "gptq8": gptq(8, 8, desc_act=True),
    "gptq8-v2-sym": gptq(8, 8, sym=True, version="gptq_v2"),
}


def packed_weights(folder, form, choose=None, model=None):
    folders = write_both(folder, *(model or llama(1)), form, choose)
    return assert_same_weights(*map(eaglejax.load_target, folders))


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_exact_and_stay_packed(name, tmp_path):
    assert len(packed_weights(tmp_path, FORMATS[name])) == 7


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FORMATS)
def test_logits_are_those_of_the_unpacked_weights(name, tmp_path):
    folders = write_both(tmp_path, *llama(1), FORMATS[name], lambda module: FORMATS[name])
    run, text = jax.jit(Target.__call__), np.int32([[3, 1, 4, 1, 5, 39]])
    found, expected = (run(eaglejax.load_target(each, "float32"), text) for each in folders)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_form_is_the_smallest(tmp_path):
    down = "layers.0.mlp.down_proj.weight"
    plain = packed_weights(tmp_path, gptq(4, 8, sym=True))[down]
    assert (plain.zeros, plain.order, plain.scales.dtype) == (None, None, np.float32)
    short = packed_weights(tmp_path, compressed("pack", 4, "group", 16))[down]
    assert (short.bits, short.group_size, short.scales.dtype) == (4, 8, bfloat16)


def test_rows_that_end_inside_a_word(tmp_path):
    config, tensors = llama(1)
    cut = {name: each[:20] for name, each in tensors.items() if "gate_" in name or "up_" in name}
    cut |= {name: each[:, :20] for name, each in tensors.items() if "down_" in name}
    model = config | {"intermediate_size": 20}, tensors | cut
    packed_weights(tmp_path, compressed("pack", 4, "channel", symmetric=False), model=model)


def test_matrices_of_many_bands():
    rng = np.random.default_rng(0)
    codes, order = rng.integers(0, 16, (136, 1048)), rng.permutation(1048)
    from_columns = from_awq(words(codes.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]))
    np.testing.assert_array_equal(signed_values(from_columns), codes - 8)
    np.testing.assert_array_equal(from_gptq(words(codes, 4).T, 4), from_columns)
    np.testing.assert_array_equal(
        signed_values(with_columns(from_columns, order)), codes[:, order] - 8
    )


def test_the_tensors_decide_which_layers_are_quantised(tmp_path):
    chosen = ("embed_tokens", "lm_head", "k_proj")
    form = compressed("pack", 4, "group", 8)
    packed = packed_weights(tmp_path, form, lambda module: module.endswith(chosen) and form)
    assert {name.split(".")[-2] for name in packed} == set(chosen)


@pytest.mark.parametrize("tables", [("embed_tokens",), ("lm_head",)])
def test_a_tied_table_may_be_quantised(tables, tmp_path):
    config, tensors = llama(1)
    kept = tensors if "lm_head" in tables else without(tensors, "lm_head.weight")
    form, model = awq(8), (config | {"tie_word_embeddings": True}, kept)
    packed = packed_weights(tmp_path, form, lambda name: name.endswith(tables) and form, model)
    assert list(packed) == [f"{tables[0]}.weight"]


def test_each_config_group_has_its_own_layout(tmp_path):
    """Blocks of 16 and of 20 give scales of one shape, so only the targets tell them apart."""
    forms = {
        "Linear": compressed("pack", 4, "group", 16),
        "re:.*mlp.*": compressed("pack", 4, "group", 20),
        "model.layers.0.mlp.up_proj": compressed("float", 8, "channel"),
    }
    groups = {
        target: form.config["config_groups"]["group_0"]
        | {"targets": [target], "format": form.config["format"]}
        for target, form in forms.items()
    }

    def choose(module):
        return is_projection(module) and forms.get(
            module, forms["re:.*mlp.*" if "mlp" in module else "Linear"]
        )

    mixed = forms["Linear"].stating(format="mixed-precision", config_groups=groups)
    assert len(packed_weights(tmp_path, mixed, choose)) == 7


def test_gptq_may_change_its_settings_by_module(tmp_path):
    dynamic = {r"-:.*\.o_proj": {}, r"+:model\.layers\.0\.mlp\..*": {"bits": 8, "group_size": -1}}
    forms = {"mlp": gptq(8, -1), "self_attn": gptq(4, 8)}

    def choose(module):
        return is_projection(module) and "o_proj" not in module and forms[module.split(".")[-2]]

    packed = packed_weights(tmp_path, gptq(4, 8).stating(dynamic=dynamic), choose)
    assert sorted(weight.bits for weight in packed.values()) == [4, 4, 4, 8, 8, 8]


@pytest.mark.parametrize("has_biases", [False, True])
def test_autogptqs_biases_of_zeros_are_used_only_where_the_model_has_biases(has_biases, tmp_path):
    config, tensors = llama(1)
    config, form = config | {"attention_bias": has_biases}, gptq(4, 8)
    stored, _ = quantised(tensors, lambda module: is_projection(module) and form)
    for name in [name for name in stored if name.endswith(".scales")]:
        stored[name.replace("scales", "bias")] = np.zeros(stored[name].shape[1], np.float16)
    folder = write(tmp_path, config | {"quantization_config": form.config}, stored)
    assert (eaglejax.load_target(folder).layers[0].self_attn.o_proj.bias is None) != has_biases


def test_activation_scales_are_ignored_in_one_line(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "eaglejax"):
        packed_weights(tmp_path, fp8())
    assert sum("activations, which are ignored" in line for line in caplog.messages) == 1
