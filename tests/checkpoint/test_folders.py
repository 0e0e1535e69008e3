"""Folders that hold more than the model: we load what Transformers loads, or say why not."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from eaglejax import LLM, EaglejaxError, SamplingParams
from eaglejax.checkpoint.families import target_config
from eaglejax.checkpoint.load import load_target
from tests.goldens import golden
from tests.models.folders import GOLDEN, assert_same, llama, refused, without, write_folder
from tests.models.references import (
    FULL,
    SHAPE,
    SLIDING,
    TOKENS,
    random_model,
    reference_logits,
    transformers,
)

CONFIG, TENSORS = llama()
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
UNUSED_WINDOW = {"sliding_window": 2, "max_window_layers": 0, "use_sliding_window": False}


def copy_of(case, folder):
    return shutil.copytree(golden(case).target_folder, folder, copy_function=shutil.copyfile)


def edit_config(folder, *dropped, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(without(config, *dropped) | keys))


def shards_among_other_weights(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(GOLDEN / "targets/llama3")
    model.save_pretrained(folder, max_shard_size="500KB")
    foreign = {"layers.0.attention.wk.weight": np.ones((32, 64), "f4")}
    save_file(foreign, folder / "consolidated.safetensors")
    stale = {"model.norm.weight": np.zeros(64, "f4")}
    save_file(stale, folder / "model-00009-of-00009.safetensors")
    return "eagle3-original"


def stored_frequencies(folder):
    path = copy_of("eagle3-original", folder) / "model.safetensors"
    names = (f"model.layers.{index}.self_attn.rotary_emb.inv_freq" for index in range(10))
    save_file(load_file(path) | {name: np.ones(8, "f4") for name in names}, path)
    return "eagle3-original"


def a_window_that_is_off(folder):
    edit_config(copy_of("eagle1-bias", folder), "layer_types", **UNUSED_WINDOW)
    return "eagle1-bias"


HARMLESS = [shards_among_other_weights, stored_frequencies, a_window_that_is_off]


def answers(folder, case):
    prompts = golden(case).prompts
    params = [SamplingParams(temperature=0, max_tokens=len(each["token_ids"])) for each in prompts]
    with LLM(folder, None, "float32") as llm:
        results = llm.generate(
            [{"prompt_token_ids": p["prompt_token_ids"]} for p in prompts], params
        )
    return [result.outputs[0].token_ids for result in results]


@pytest.mark.parametrize("change", HARMLESS)
def test_leftovers_give_the_golden_target(change, tmp_path):
    case = change(tmp_path / "model")
    assert_same(load_target(tmp_path / "model", "float32"), golden(case).target)


@pytest.mark.exhaustive
@pytest.mark.parametrize("change", HARMLESS)
def test_leftovers_give_the_golden_tokens(change, tmp_path):
    case = change(tmp_path / "model")
    assert answers(tmp_path / "model", case) == [each["token_ids"] for each in golden(case).prompts]


def test_a_window_that_is_on_applies_to_every_layer(tmp_path):
    a_window_that_is_off(folder := tmp_path / "model")
    edit_config(folder, use_sliding_window=True)
    assert [layer.window for layer in load_target(folder).config.layers] == [2] * 8


@pytest.mark.exhaustive
def test_a_window_that_is_on_changes_every_answer(tmp_path):
    case = a_window_that_is_off(folder := tmp_path / "model")
    edit_config(folder, use_sliding_window=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for prompt, answer in zip(golden(case).prompts, answers(folder, case), strict=True):
        logits = reference_logits(model, [prompt["prompt_token_ids"] + answer])[0]
        assert prompt["token_ids"] != answer == logits.argmax(-1)[-len(answer) - 1 : -1].tolist()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json"])
def test_a_clone_without_git_lfs(tmp_path, name):
    (write_folder(tmp_path, CONFIG, TENSORS) / "model.safetensors").unlink()
    (tmp_path / name).write_text(LFS_POINTER)
    with refused(name, "git-LFS"):
        LLM(tmp_path)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return load_target(write_folder(tmp_path_factory.mktemp("plain"), CONFIG, TENSORS))


def test_tensors_that_cannot_change_the_logits_are_left_out(plain, tmp_path):
    names = (
        "v_head.summary.weight",
        "score.weight",
        "mtp.fc.weight",
        "model.position_ids",
        "model.rotary_emb.original_inv_freq",
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "model.layers.0.self_attn.k_proj.k_scale",
        "model.layers.1.mlp.up_proj._extra_state",
    )
    spare = {name: np.ones(3) for name in names}
    assert_same(load_target(write_folder(tmp_path, CONFIG, TENSORS | spare)), plain)


def test_a_note_says_that_kv_cache_scales_are_not_used(tmp_path, caplog):
    scale = {"model.layers.0.self_attn.v_scale": np.ones(1)}
    with caplog.at_level("INFO", "eaglejax"):
        load_target(write_folder(tmp_path, CONFIG, TENSORS | scale))
    assert "scales, such as 'layers.0.self_attn.v_scale', are not used" in caplog.text


@pytest.mark.parametrize(
    "name", ["0.self_attn.q_proj.bias", "0.mlp.up_proj.weight_scale", "2.mlp.up_proj.weight"]
)
def test_tensors_that_contradict_the_config_are_refused(tmp_path, name):
    with refused(name, "not part"):
        load_target(write_folder(tmp_path, CONFIG, TENSORS | {f"model.layers.{name}": np.ones(3)}))


def write_shards(folder, shards):
    (write_folder(folder, CONFIG, TENSORS) / "model.safetensors").unlink()
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    places = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def test_a_tensor_may_be_in_two_shards_only_if_they_agree(plain, tmp_path):
    again = {name: TENSORS[name] for name in ("model.norm.weight", "lm_head.weight")}
    shards = {"a.safetensors": without(TENSORS, "lm_head.weight"), "b.safetensors": again}
    assert_same(load_target(write_shards(tmp_path, shards)), plain)
    again["model.norm.weight"] = np.zeros(32, "f4")
    with refused("'norm.weight' is stored twice"):
        load_target(write_shards(tmp_path, shards))


def test_an_index_cannot_reach_outside_its_folder(tmp_path):
    with refused("'../a.safetensors'", "outside"):
        load_target(write_shards(tmp_path / "model", {"../a.safetensors": TENSORS}))


def test_the_file_that_a_config_names_comes_first(plain, tmp_path):
    zeros = jax.tree.map(np.zeros_like, TENSORS)
    write_folder(tmp_path, CONFIG | {"transformers_weights": "own.safetensors"}, zeros)
    save_file(TENSORS, tmp_path / "own.safetensors")
    assert_same(load_target(tmp_path), plain)


def test_a_broken_link_is_no_file(plain, tmp_path):
    write_shards(tmp_path, {"a.safetensors": TENSORS})
    (tmp_path / "model.safetensors").symlink_to("deleted")
    assert_same(load_target(tmp_path), plain)


@pytest.mark.parametrize("name", ["FSDPLlamaForCausalLM", "LlamaModel", "MistralForCausalLM"])
def test_the_model_type_decides_the_family(name):
    assert target_config(CONFIG | {"architectures": [name]}) == target_config(CONFIG)


def test_a_models_own_code_is_never_run(plain, tmp_path):
    code = CONFIG | {"auto_map": {"AutoModelForCausalLM": "own.OwnForCausalLM"}}
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert_same(load_target(write_folder(tmp_path, code, TENSORS)), plain)
    for keys in ({"model_type": "own"}, {"architectures": ["OwnForCausalLM"]}, {"kv_lora_rank": 8}):
        with refused("never runs a model's code"):
            LLM(write_folder(tmp_path, code | keys, TENSORS), trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_moe", "glm4_moe"])
def test_absent_keys_have_transformers_defaults(family):
    keys = {"model_type": family, "eos_token_id": None, "head_dim": 16}
    whole = json.loads(transformers.AutoConfig.for_model(**keys).to_json_string())
    assert target_config(keys) == target_config(whole)


def test_a_null_rope_has_transformers_default():
    keys = {"model_type": "gemma4_text", "rope_parameters": None}
    whole = json.loads(transformers.AutoConfig.for_model(**keys).to_json_string())
    assert target_config(keys).layers == target_config(whole).layers


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"mlp_bias": True}),
        ("qwen3_moe", {"layer_types": [SLIDING, FULL], "sliding_window": 4}),
    ],
)
def test_keys_that_a_family_does_not_read(family, keys):
    config = SHAPE | {"model_type": family}
    assert target_config(config | keys) == target_config(config)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"layer_types": [SLIDING, FULL], "sliding_window": 4}, "'use_sliding_window'"),
        ({"configuration_files": ["config.5.0.0.json"]}, "'configuration_files'"),
        (
            {"rope_parameters": {"rope_theta": 5}, "rope_scaling": {"type": "yarn", "factor": 4}},
            "move the scaling into 'rope_parameters'",
        ),
    ],
)
def test_a_config_with_two_readings_is_refused(keys, cause):
    with refused(cause):
        target_config(SHAPE | {"model_type": "qwen2"} | keys)


OTHER_FAMILIES_KEYS = [
    {"attention_bias": False},
    {"mlp_bias": True},
    {"hidden_act": "gelu_new"},
    {"hidden_activation": "silu"},
    {"sliding_window": 3},
    {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1},
    {"sliding_window": 3, "layer_types": [FULL, SLIDING]},
    {"sliding_window_pattern": 1},
    {"rope_theta": 7.0},
    {"rope_scaling": {"type": "linear", "factor": 2.0}},
    {"rope_scaling": {"rope_type": "default"}},
    {"rope_local_base_freq": 7.0},
    {"partial_rotary_factor": 1.0},
    {"final_logit_softcapping": 2.0},
    {"query_pre_attn_scalar": 3},
    {"norm_topk_prob": False},
    {"use_qk_norm": False},
    {"tie_word_embeddings": True},
    {"num_experts_per_tok": 2},
]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case",
    [
        *("llama3", "mistral", "qwen2-window", "qwen3", "qwen3-moe", "glm", "gemma3", "gemma4-moe"),
        *("deepseek", "glm-flash", "qwen3.5", "qwen3.5-moe", "qwen3-next"),
    ],
)
def test_no_edit_of_a_config_gives_another_model_than_in_transformers(case, tmp_path):
    random_model(case).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    edits = [config | keys for keys in OTHER_FAMILIES_KEYS]
    edits += [edit for key in config for edit in (without(config, key), config | {key: None})]
    logits_of, compared = jax.jit(lambda target: target(TOKENS)), 0
    for edit in edits:
        (tmp_path / "config.json").write_text(json.dumps(edit))
        try:
            ours = logits_of(load_target(tmp_path, "float32"))
        except EaglejaxError:
            continue
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
            theirs = reference_logits(model.requires_grad_(False))
        except Exception:  # we may load what it cannot
            continue
        changed = {key for key in config | edit if config.get(key, ...) != edit.get(key, ...)}
        rounding = 4e-4 if case == "qwen3.5-moe" else 2e-4  # its norms double each error
        np.testing.assert_allclose(ours, theirs, atol=rounding, err_msg=str(changed))
        compared += 1
    assert compared > len(edits) / 3
