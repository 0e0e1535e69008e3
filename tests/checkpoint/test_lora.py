"""LoRA folders against their equations in NumPy. `peft_oracle.py` compares with PEFT itself."""

import json
import logging

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from eaglejax import load_target, save
from eaglejax.checkpoint.weights import named_variables
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from tests.draft.mtp_references import read_folder
from tests.goldens import write_chat_model
from tests.models.folders import assert_same, llama, random_tensors, refused, without, write_folder
from tests.models.references import random_model, transformers

CONFIG, TENSORS = llama()
QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
TABLE = "model.embed_tokens"


def factors(module, rank=2, tensors=TENSORS):
    rows, columns = tensors[f"{module}.weight"].shape
    shapes = {"lora_A.weight": (rank, columns), "lora_B.weight": (rows, rank)}
    if module == TABLE:
        shapes = {"lora_embedding_A": (rank, rows), "lora_embedding_B": (columns, rank)}
    return random_tensors({f"{module}.{name}": shape for name, shape in shapes.items()}, rank)


def write_adapter(folder, base, tensors, **keys):
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 6}
    config |= {"base_model_name_or_path": str(base), "use_qalora": False, "qalora_group_size": 16}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | keys))
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    return folder


def unmerged(module, adapter, scale, tensors=TENSORS):
    """The matrix of x -> Wx + scale * B(Ax), found by applying that to each unit vector."""
    weight = np.float64(tensors[f"{module}.weight"])
    down, up = (value for name, value in adapter.items() if name.startswith(f"{module}.lora_"))
    if module == TABLE:
        return np.stack([row + scale * up @ down[:, token] for token, row in enumerate(weight)])
    return np.stack([weight @ x + scale * up @ (down @ x) for x in np.eye(weight.shape[1])], 1)


def assert_weights(target, expected):
    found = named_variables(target)
    assert found.keys() == {name.removeprefix("model.") for name in expected}
    for name, weight in expected.items():
        np.testing.assert_allclose(found[name.removeprefix("model.")][...], weight, atol=1e-6)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("base"), CONFIG, TENSORS)


@pytest.mark.parametrize(
    ("keys", "rank", "scales"),
    [
        ({}, 2, (3, 3, 3)),
        ({"alpha_pattern": {".*": 32}}, 2, (16, 16, 16)),
        ({"use_rslora": True}, 2, [6 / 2**0.5] * 3),
        (
            {
                "rank_pattern": {"down_proj": 4},
                "alpha_pattern": {r"^model\.layers\.0.*": 1, "proj": 9},
            },
            4,
            (0.5, 1.5, 3),
        ),
    ],
)
def test_each_update_is_added_at_its_own_scale(base, tmp_path, keys, rank, scales):
    adapter = factors(QUERY) | factors(DOWN, rank) | factors(TABLE)
    expected = {
        f"{module}.weight": unmerged(module, adapter, scale)
        for module, scale in zip((QUERY, DOWN, TABLE), scales, strict=True)
    }
    assert_weights(
        load_target(write_adapter(tmp_path, base, adapter, **keys), "float32"), TENSORS | expected
    )


@pytest.mark.parametrize(
    ("keys", "applied"),
    [
        ({"target_modules": ["q_proj", "proj"]}, [QUERY]),
        ({"target_modules": [DOWN, "embed_tokens"]}, [DOWN, TABLE]),
        ({"target_modules": r".*\.1\..*|q_proj"}, [DOWN]),
        ({"target_modules": "all-linear"}, [QUERY, DOWN]),
        ({"target_modules": "all-linear", "exclude_modules": ["mlp.down_proj"]}, [QUERY]),
        ({"target_modules": ".*", "exclude_modules": ".*_proj"}, [TABLE]),
        ({"target_modules": ["q_proj", "down_proj"], "layers_to_transform": 0}, [QUERY]),
        (
            {
                "target_modules": ["q_proj", "down_proj", "embed_tokens"],
                "layers_to_transform": [1],
                "layers_pattern": "layers",
            },
            [DOWN],
        ),
    ],
)
def test_only_the_targeted_modules_are_updated(base, tmp_path, caplog, keys, applied):
    adapter = factors(QUERY) | factors(DOWN) | factors(TABLE)
    expected = {f"{module}.weight": unmerged(module, adapter, 3) for module in applied}
    with caplog.at_level(logging.WARNING, "eaglejax"):
        target = load_target(write_adapter(tmp_path, base, adapter, **keys), "float32")
    assert_weights(target, TENSORS | expected)
    assert f"the updates of {3 - len(applied)} modules" in caplog.text


@pytest.mark.parametrize("layout", ["apart", "stacked", "saved"])
def test_one_experts_updates_reach_it_however_the_base_stores_experts(tmp_path, layout):
    model, prefix = random_model("qwen3-moe"), "model.layers.0.mlp.experts"
    model.save_pretrained(tmp_path / "apart")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    save(load_target(tmp_path / "apart", "float32"), tmp_path / "saved")
    config, tensors = read_folder(tmp_path / "apart")
    modules = [f"{prefix}.{name}_proj" for name in ("0.gate", "2.up", "2.down")]
    adapter = {k: v for module in modules for k, v in factors(module, 2, tensors).items()}
    whole = {f"{prefix}.1.up_proj.weight": tensors[f"{prefix}.3.gate_proj.weight"]}
    sums = {f"{each}.weight": np.float32(unmerged(each, adapter, 3, tensors)) for each in modules}
    write_folder(tmp_path / "expected", config, tensors | sums | whole)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "expected")

    write_adapter(tmp_path / "adapter", tmp_path / layout, adapter | whole)
    found = named_variables(load_target(tmp_path / "adapter", "float32"))
    for name, stack in expected.get_submodule(prefix).state_dict().items():
        np.testing.assert_allclose(found[f"layers.0.mlp.experts.{name}"][...], stack, atol=1e-6)

    beyond = {name.replace(".0.gate", ".99.gate"): each for name, each in adapter.items()}
    with refused("experts.99.gate_proj", "no such matrix"):
        load_target(write_adapter(tmp_path / "adapter", tmp_path / layout, beyond))


def test_dora_gives_each_output_its_stated_length(base, tmp_path):
    adapter, lengths = factors(DOWN), np.arange(1, 33, dtype="f4") / 32
    write_adapter(
        tmp_path, base, adapter | {f"{DOWN}.lora_magnitude_vector": lengths}, use_dora=True
    )
    rows = unmerged(DOWN, adapter, 3)
    rows = [row * length / np.sqrt(row @ row) for row, length in zip(rows, lengths, strict=True)]
    assert_weights(load_target(tmp_path, "float32"), TENSORS | {f"{DOWN}.weight": rows})


@pytest.mark.parametrize("module", [TABLE, "lm_head"])
def test_an_update_of_a_tied_table_reaches_only_its_own_use(tmp_path, module):
    tied = CONFIG | {"tie_word_embeddings": True}
    base = write_folder(tmp_path / "base", tied, without(TENSORS, "lm_head.weight"))
    tensors, adapter = TENSORS | {"lm_head.weight": TENSORS[f"{TABLE}.weight"]}, factors(module)
    target = load_target(write_adapter(tmp_path, base, adapter), "float32")
    assert_weights(target, tensors | {f"{module}.weight": unmerged(module, adapter, 3, tensors)})
    assert load_target(write_adapter(tmp_path, base, factors(QUERY))).lm_head is None


def test_tables_stored_whole_may_add_tokens(base, tmp_path):
    grown = random_tensors({f"{TABLE}.weight": (44, 32), "lm_head.weight": (44, 32)}, 1)
    inner = {"lm_head.modules_to_save.weight": grown["lm_head.weight"]}
    inner["lm_head.original_module.weight"] = np.zeros((44, 32), "f4")
    write_adapter(tmp_path, base, grown | inner, modules_to_save=["embed_tokens", "lm_head"])
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 43}')
    target = load_target(tmp_path, "float32")
    assert (target.config.vocab_size, target.config.eos_token_ids) == (44, (43,))
    assert_weights(target, TENSORS | grown)


@pytest.mark.parametrize("text_model", ["model.language_model.", "language_model.model."])
def test_of_a_multimodal_adapter_only_the_text_model_counts(base, tmp_path, text_model):
    adapter = {name.replace("model.", text_model): each for name, each in factors(QUERY).items()}
    write_adapter(tmp_path, base, adapter | {"model.vision_tower.fc.lora_A.weight": np.ones(2)})
    expected = TENSORS | {f"{QUERY}.weight": unmerged(QUERY, factors(QUERY), 3)}
    assert_weights(load_target(tmp_path, "float32"), expected)


def test_auto_loses_no_small_update_to_a_bfloat16_base(tmp_path):
    tensors = {name: array.astype(jnp.bfloat16) for name, array in TENSORS.items()}
    base, adapter = write_folder(tmp_path / "base", CONFIG, tensors), factors(QUERY)
    target = load_target(write_adapter(tmp_path, base, adapter, lora_alpha=1e-3))
    assert target.norm.weight.dtype == target.config.dtype
    expected = tensors | {f"{QUERY}.weight": unmerged(QUERY, adapter, 5e-4, tensors)}
    assert_weights(
        target, {name: x.astype(target.norm.weight.dtype) for name, x in expected.items()}
    )


def test_the_base_may_be_a_save_or_lie_beside_the_adapter(base, tmp_path):
    expected = load_target(write_adapter(tmp_path / "first", base, factors(QUERY)))
    save(load_target(base), tmp_path / "saved-base")
    folder = write_adapter(tmp_path / "second", "saved-base", factors(QUERY))
    (folder / "config.json").write_text(json.dumps(CONFIG))  # some trainers add the base's
    assert_same(load_target(folder), expected)


def test_an_adapters_own_tokenizer_and_settings_come_before_its_bases(tmp_path):
    base = write_chat_model(tmp_path / "base", temperature=0.5)
    folder = write_adapter(tmp_path / "adapter", base, {"model.norm.weight": np.zeros(64, "f4")})
    pair = load_models(EngineArgs(folder, None))
    assert (pair.tokenizer.folder, pair.sampling_defaults) == (base, {"temperature": 0.5})
    assert not np.any(pair.target.norm.weight[...])
    (folder / "tokenizer.json").write_bytes((base / "tokenizer.json").read_bytes())
    (folder / "generation_config.json").write_text('{"top_k": 3}')
    pair = load_models(EngineArgs(folder, None))
    assert (pair.tokenizer.folder, pair.sampling_defaults) == (folder, {"top_k": 3})


def test_beside_whole_weights_an_adapter_is_ambiguous(base, tmp_path):
    write_adapter(write_folder(tmp_path, CONFIG, TENSORS), base, factors(QUERY))
    with refused("both whole weights and a LoRA adapter"):
        load_target(tmp_path)
    (tmp_path / "adapter_model.safetensors").unlink()
    assert_same(load_target(tmp_path), load_target(base))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "'PREFIX_TUNING'"),
        ({"task_type": "SEQ_CLS"}, "'SEQ_CLS'"),
        ({"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4'"),
        ({"alora_invocation_tokens": [1, 2]}, "'alora_invocation_tokens'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "'layer_replication'"),
        ({"target_parameters": ["experts.down_proj"]}, "'target_parameters'"),
        ({"next_years_variant": True}, "'next_years_variant'"),
        ({"base_model_name_or_path": None}, "must name the model"),
        ({"base_model_name_or_path": "./moved"}, "no folder './moved'"),
        ({"rank_pattern": {"(": 2}}, "not a pattern"),
        ({"target_modules": "("}, "in 'target_modules' is not a pattern"),
        (
            {"target_modules": "q_proj"},
            "select none of the modules",
        ),  # a pattern for the whole name
        ({"r": 4}, "[2, 32], expected [4, 32]"),
        ({"use_dora": True}, "lora_magnitude_vector' is missing"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(base, tmp_path, keys, cause):
    with refused(cause):
        load_target(write_adapter(tmp_path, base, factors(QUERY), **keys))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (without(factors(QUERY), f"{QUERY}.lora_B.weight"), "lora_B.weight' is missing"),
        ({"model.layers.7.mlp.up_proj.lora_A.weight": np.ones((2, 32))}, "no such matrix"),
        (factors(QUERY) | {f"{QUERY}.lora_E": np.ones(2)}, "lora_E"),
        (factors(QUERY) | {f"{QUERY}.lora_B.bias": np.ones(32)}, "'lora_bias'"),
    ],
)
def test_tensors_that_fit_no_layer_are_refused(base, tmp_path, tensors, cause):
    with refused(cause):
        load_target(write_adapter(tmp_path, base, tensors))
