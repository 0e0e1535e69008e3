import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from eaglejax import load_head, save, score
from eaglejax.checkpoint.families import target_config
from eaglejax.checkpoint.load import load_target
from tests.draft.head_folders import eagle3_tensors, specforge
from tests.models.folders import GOLDEN, assert_same, llama, refused, without, write_folder

CONFIG, TENSORS = llama()


@pytest.mark.cpu_only  # the rules differ by device
@pytest.mark.parametrize(
    ("stored", "option", "weights", "arithmetic"),
    [
        ("bfloat16", "auto", "bfloat16", "float32"),
        ("float16", "auto", "float32", "float32"),
        ("float32", "auto", "float32", "float32"),
        ("bfloat16", "float32", "float32", "float32"),
        ("float32", "bfloat16", "bfloat16", "bfloat16"),
    ],
)
def test_dtypes(tmp_path, stored, option, weights, arithmetic):
    tensors = {name: array.astype(jnp.dtype(stored)) for name, array in TENSORS.items()}
    target = load_target(write_folder(tmp_path, CONFIG, tensors), option)
    assert target.config.dtype == arithmetic
    assert {leaf.dtype.name for leaf in jax.tree.leaves(target)} == {weights}
    expected = tensors["lm_head.weight"].astype(jnp.dtype(weights))
    np.testing.assert_array_equal(target.lm_head.weight[...], expected)


@pytest.mark.parametrize(("param_dtype", "survives"), [(None, False), (jnp.float32, True)])
def test_a_small_update_survives_only_in_float32_weights(tmp_path, param_dtype, survives):
    tensors = {name: array.astype(jnp.bfloat16) for name, array in TENSORS.items()}
    folder = write_folder(tmp_path / "target", CONFIG, tensors)
    target = load_target(folder, "bfloat16", param_dtype=param_dtype)
    head = load_head(
        write_folder(tmp_path / "head", specforge(), eagle3_tensors()), target, aux_layers=[0, 1, 2]
    )
    assert target.config.dtype == head.config.dtype == "bfloat16"
    assert {spec.dtype for spec in target.kv_specs + head.kv_specs} == {"bfloat16"}
    for model in (target, head):
        before = np.asarray(model.norm.weight[...])
        model.norm.weight[...] = after = (before + 1e-5).astype(before.dtype)
        assert (after != before).all() == (after != before).any() == survives
    save(target, tmp_path / "saved")
    assert_same(load_target(tmp_path / "saved", "bfloat16", param_dtype=param_dtype), target)


@pytest.mark.exhaustive
def test_small_steps_add_up_with_16_bit_arithmetic(tmp_path):
    folder, tokens = write_folder(tmp_path, CONFIG, TENSORS), np.arange(12, dtype="i4")[None]

    @jax.jit
    def step(target):
        loss, slopes = jax.value_and_grad(lambda t: -score(t, tokens, np.int32([12])).mean())(
            target
        )
        return jax.tree.map(lambda w, slope: w - 1e-4 * jnp.sign(slope), target, slopes), loss

    def progress(target):
        losses = []
        for _ in range(30):
            target, loss = step(target)
            losses.append(loss)
        return losses[0] - losses[-1]

    exact = progress(load_target(folder, "float32"))
    assert progress(load_target(folder, "bfloat16", param_dtype="float32")) > 0.8 * exact
    assert progress(load_target(folder, "bfloat16")) < 0.4 * exact


def test_an_unknown_dtype_is_refused():
    with refused("param_dtype 'int8'"):
        load_target(GOLDEN / "targets/llama3", param_dtype=np.dtype("int8"))
    with refused("dtype 'float64'"):
        target_config(CONFIG, "float64")


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"eos_token_id": [3, 4]}, (3, 4)),
        ({"eos_token_id": [4, 40, -1, 4, 0]}, (4, 0)),
        ({"eos_token_id": 0}, (0,)),
        ({}, (7,)),
        (None, (7,)),
    ],
)
def test_eos_ids_prefer_the_generation_config(tmp_path, generation, expected):
    write_folder(tmp_path, CONFIG | {"eos_token_id": 7}, TENSORS)
    if generation is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    assert load_target(tmp_path).config.eos_token_ids == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "each layer type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "'low_freq_factor' is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
        ({"hidden_size": None}, "'hidden_size' is missing"),
        ({"hidden_size": "32"}, "'hidden_size' must be a positive integer"),
        ({"hidden_size": 32.5}, "'hidden_size' must be a positive integer"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
    ],
)
def test_configs_that_cannot_be_honoured_are_refused_by_name(change, cause):
    with refused(cause):
        target_config(CONFIG | change)


def test_yarn_added_to_a_config_lengthens_the_context():
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 100}
    config = CONFIG | {"max_position_embeddings": 128, "rope_scaling": yarn}
    assert target_config(config).max_positions == 400


def test_whole_numbers_may_have_a_point():
    config = CONFIG | {"eos_token_id": [3]}
    pointed = json.loads(json.dumps(config), parse_int=float)
    assert repr(target_config(pointed)) == repr(target_config(config))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    write_folder(tmp_path, CONFIG, TENSORS)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    assert load_target(tmp_path).config == target_config(CONFIG)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_file_is_named(tmp_path, name, kept):
    path = write_folder(tmp_path, CONFIG, TENSORS) / name
    path.write_bytes(path.read_bytes()[:kept])
    with refused(name):
        load_target(tmp_path)


def test_absent_weights_are_named(tmp_path):
    weights = write_folder(tmp_path, CONFIG, TENSORS) / "model.safetensors"
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    with refused("git lfs pull"):
        load_target(tmp_path)
    weights.unlink()
    with refused("has no weights"):
        load_target(tmp_path)
    index = {"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(TENSORS, tmp_path / "first.safetensors")
    with refused("second.safetensors"):
        load_target(tmp_path)


@pytest.mark.parametrize(
    ("tensors", "causes"),
    [
        (without(TENSORS, "lm_head.weight"), ["'lm_head.weight' is missing", "[40, 32]"]),
        (TENSORS | {"model.extra": np.ones(3)}, ["'extra'", "not part"]),
        (TENSORS | {"model.norm.weight": np.ones(3)}, ["'norm.weight'", "[3]", "[32]"]),
        (TENSORS | {"lm_head.weight": np.ones((40, 32), np.int8)}, ["quantised"]),
    ],
)
def test_wrong_tensors_are_named(tmp_path, tensors, causes):
    with refused(*causes):
        load_target(write_folder(tmp_path, CONFIG, tensors))


def test_a_tied_config_with_two_different_tables_keeps_both(tmp_path):
    target = load_target(write_folder(tmp_path, CONFIG | {"tie_word_embeddings": True}, TENSORS))
    np.testing.assert_array_equal(target.output_layer.weight[...], TENSORS["lm_head.weight"])


@pytest.mark.parametrize("head", sorted(GOLDEN.glob("*/head")), ids=lambda path: path.parent.name)
def test_a_head_is_not_a_target(head):
    with refused("is a draft head"):
        load_target(head)


def test_loading_compiles_nothing_and_imports_no_heavy_library():
    script = f"""
import sys, jax
from eaglejax import load_head, load_target
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
load_head({str(GOLDEN / "eagle3-original/head")!r}, load_target({str(GOLDEN / "targets/llama3")!r}))
assert events and not [name for name in events if "backend_compile" in name]
assert not {{"torch", "transformers", "orbax.checkpoint"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
