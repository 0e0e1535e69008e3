"""What is refused by name, and the keys of published checkpoints that must not be."""

import json

import numpy as np
import pytest
from ml_dtypes import float8_e5m2

import eaglejax
from eaglejax.checkpoint.families import target_config
from tests.models.folders import llama, refused
from tests.quantised.packers import awq, compressed, fp8, gptq, quantised, write

CONFIG, TENSORS = llama(1)
UP = "model.layers.0.mlp.up_proj"
FP8, AWQ, GPTQ = fp8((16, 16), "weight_scale_inv"), awq(8), gptq(4, 8, desc_act=True)
INT4, INT8 = compressed("pack", 4, "group", 8, symmetric=False), compressed("int", 8, "channel")


def with_weights(form=INT4, **keys):
    group = form.config["config_groups"]["group_0"]
    return form.config | {"config_groups": {"0": group | {"weights": group["weights"] | keys}}}


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes'"),
        ({"load_in_8bit": True}, "'load_in_8bit'"),
        ({"quant_method": "mxfp4"}, "'mxfp4'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "'NVFP4'"),
        (FP8.config | {"fmt": "e5m2"}, "'e5m2'"),
        (FP8.config | {"expert_dtype": "fp4"}, "'fp4'"),
        (FP8.config | {"weight_block_size": [128]}, "'weight_block_size'"),
        (FP8.config | {"use_mxfp8": True}, "'use_mxfp8'"),
        (AWQ.config | {"version": "GEMV"}, "'GEMV'"),
        (AWQ.config | {"version": "marlin"}, "'marlin'"),
        (AWQ.config | {"bits": 8}, "'bits' set to 8"),
        (AWQ.config | {"zero_point": False}, "'zero_point'"),
        (AWQ.config | {"backend": "llm-awq"}, "'llm-awq'"),
        (GPTQ.config | {"bits": 3}, "'bits' set to 3"),
        (GPTQ.config | {"group_size": 0}, "'group_size'"),
        (GPTQ.config | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ.config | {"is_marlin_format": True}, "'is_marlin_format'"),
        (GPTQ.config | {"pack_dtype": "int16"}, "'pack_dtype'"),
        (GPTQ.config | {"method": "qqq"}, "'qqq'"),
        (GPTQ.config | {"act_bits": 8}, "'act_bits' set to 8"),
        (GPTQ.config | {"rotation": "hadamard"}, "'rotation'"),
        (GPTQ.config | {"dynamic": {".*mlp": {"bits": 2}}}, "'bits' set to 2"),
        (GPTQ.config | {"dynamic": {"-:(": {}}}, "not a valid pattern"),
        (INT4.config | {"format": "nvfp4-pack-quantized"}, "'nvfp4-pack-quantized'"),
        (INT4.config | {"format": "marlin-24"}, "'marlin-24'"),
        (INT4.config | {"format": "dense"}, "'dense'"),
        (INT4.config | {"format": "float-quantized"}, "cannot hold"),
        (INT4.config | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparsity_config'"),
        (INT4.config | {"transform_config": {"config_groups": {"u": {}}}}, "'transform_config'"),
        (INT4.config | {"config_groups": {}}, "'config_groups'"),
        (INT4.config | {"config_groups": {"W4A16": ["Linear"]}}, "'W4A16'"),
        (with_weights(num_bits=2), "'num_bits' set to 2"),
        (with_weights(type="float"), "FP4"),
        (with_weights(type="codebook"), "'codebook'"),
        (with_weights(strategy="tensor_group"), "'tensor_group'"),
        (with_weights(dynamic=True), "'dynamic'"),
        (with_weights(group_size=None), "'group_size' is missing"),
    ],
)
def test_a_config_is_refused_before_any_weights_are_needed(stated, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": stated}))
    with refused(named):
        eaglejax.load_target(tmp_path)


@pytest.mark.parametrize(
    "stated",
    [
        FP8.config | {"activation_scheme": "dynamic", "fmt": "e4m3", "scale_fmt": "ue8m0"},
        FP8.config | {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]},
        AWQ.config
        | {"version": "GEMM", "backend": "autoawq", "do_fuse": False, "zero_point": True},
        {"quant_method": "awq", "w_bit": 4, "q_group_size": 128, "exllama_config": None},
        GPTQ.config | {"damp_percent": 0.1, "model_file_base_name": "model", "dataset": "c4"},
        GPTQ.config | {"exllama_config": {"version": 1}, "use_exllama": True, "batch_size": 1},
        GPTQ.config | {"meta": {"quantizer": ["gptqmodel:4.0.0"]}, "pack_dtype": "int32"},
        GPTQ.config | {"is_marlin_format": False, "lm_head": False, "dynamic": {"-:.*gate$": {}}},
        GPTQ.config | {"pack_impl": "cpu", "method": "gptq", "act_bits": 16, "act_sym": True},
        INT4.config | {"quantization_status": "frozen", "global_compression_ratio": 1.9},
        INT4.config | {"sparsity_config": {"format": "dense", "global_sparsity": 0.14}},
        INT8.config | {"format": "naive-quantized", "kv_cache_scheme": {"num_bits": 8}},
        with_weights(actorder="static", zp_dtype="torch.int8", observer_kwargs={"grid": 100}),
    ],
)
def test_harmless_keys_pass(stated):
    assert target_config(CONFIG | {"quantization_config": stated}) == target_config(CONFIG)


@pytest.mark.parametrize(
    ("form", "part", "change", "problem"),
    [
        (FP8, "weight_scale_inv", None, "weight_scale' is missing"),
        (FP8, "weight_scale_inv", lambda x: x[:1], "has shape [1, 2], expected [2, 2]"),
        (FP8, "weight", lambda x: x.astype(float8_e5m2), "is float8_e5m2"),
        (FP8, "weight", np.float32, "is float32, expected float8_e4m3fn"),
        (FP8, "weight", None, "weight' is missing"),
        (FP8, "weight_global_scale", lambda x: np.ones(1, np.float32), "weight_global_scale"),
        (INT8, "weight_zero_point", lambda x: np.ones((24, 1), np.int8), "'symmetric'"),
        (INT4, "weight_zero_point", None, "weight_zero_point' is missing"),
        (INT4, "weight_shape", None, "weight_shape' is missing"),
        (INT4, "weight_shape", lambda x: x * 2, "weight_packed' has shape"),
        (INT4, "weight_scale", np.transpose, "has shape [4, 24], expected [24, 4]"),
        (AWQ, "qzeros", None, "qzeros' is missing"),
        (AWQ, "qweight", np.ravel, "expected 2 axes"),
        (AWQ, "weight", lambda x: np.ones((24, 32), np.float32), "weight' is not part"),
        (AWQ, "g_idx", lambda x: np.zeros(32, np.int32), "g_idx' is not part"),
        (GPTQ, "g_idx", None, "'desc_act'"),
        (GPTQ, "g_idx", lambda x: x + 1, "groups from 0 to 3"),
        (GPTQ, "g_idx", lambda x: x[1:], "has shape [31], expected [32]"),
        (gptq(4, 8, sym=True), "qzeros", lambda x: x + 0x11111111, "'checkpoint_format'"),
        (GPTQ, "bias", lambda x: np.ones(24, np.float32), "not part of this model"),
    ],
)
def test_a_bad_tensor_is_named(form, part, change, problem, tmp_path):
    stored, _ = quantised(TENSORS, {UP: form}.get)
    before = stored.pop(f"{UP}.{part}", None)
    if change:
        stored[f"{UP}.{part}"] = change(before)
    with refused(problem, "layers.0.mlp.up_proj."):
        eaglejax.load_target(write(tmp_path, CONFIG | {"quantization_config": form.config}, stored))


@pytest.mark.parametrize("form", [FP8, INT4, GPTQ])
def test_quantised_tensors_need_their_config(form, tmp_path):
    stored, _ = quantised(TENSORS, {UP: form}.get)
    with refused("'quantization_config'", "up_proj"):
        eaglejax.load_target(write(tmp_path, CONFIG, stored))


def test_fp8_with_no_scales_is_not_taken_for_weights(tmp_path):
    stored, _ = quantised(TENSORS, {UP: FP8}.get)
    with refused("up_proj.weight", "float8_e4m3fn"):
        eaglejax.load_target(write(tmp_path, CONFIG, {name: stored[name] for name in TENSORS}))


def test_an_adapter_over_a_quantised_base(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    base.mkdir(), adapter.mkdir()
    (base / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": AWQ.config}))
    lora = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(lora))
    with refused("LoRA adapter over a quantised base", "'awq'"):
        eaglejax.load_target(adapter)
