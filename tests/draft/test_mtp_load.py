"""Finding, reading, saving and refusing MTP drafters. Nothing here compiles a step."""

import json
import logging
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import eaglejax
from eaglejax.draft.loading.load import read_head
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from tests.draft.mtp_references import read_folder
from tests.models.folders import assert_same, refused, without, write_folder

ORDERING = "masked_embedding.token_ordering"


def test_auto_takes_a_checkpoints_own_layers_if_it_has_them(reference, tmp_path, caplog):
    case = reference("one-layer")
    config, tensors = read_folder(case.target_folder)
    bare = without(tensors, *(name for name in tensors if name.startswith("model.layers.1.")))
    write_folder(tmp_path, config, bare)
    with caplog.at_level(logging.INFO, "eaglejax"):
        assert (
            load_models(EngineArgs(case.target_folder, dtype="float32")).head.config
            == case.head.config
        )
        assert "drafting with the MTP layers" in caplog.text
        assert load_models(EngineArgs(tmp_path)).head is None
        assert "drafting by n-gram lookup" in caplog.text
    named = load_models(EngineArgs(tmp_path, {"model": case.target_folder}, "float32"))
    assert named.head.config == case.head.config
    with refused("holds no MTP layers", "assistant"):
        load_models(EngineArgs(tmp_path, {"method": "mtp"}))
    with refused("holds no MTP layers", "'model.layers.1.'"):
        eaglejax.load_head(tmp_path, case.target)
    with refused("no head is bundled", "name its own checkpoint"):
        eaglejax.load_head(None, case.target)


@pytest.mark.parametrize(
    ("name", "prefix"), [("one-layer", "model.layers.1."), ("qwen3.5-moe", "mtp.")]
)
@pytest.mark.parametrize(
    ("file", "is_indexed"), [("extra.safetensors", True), ("model_mtp.safetensors", False)]
)
def test_layers_may_lie_in_a_file_of_their_own(reference, tmp_path, name, prefix, file, is_indexed):
    case = reference(name)
    config, tensors = read_folder(case.head_folder)
    layers = {key: each for key, each in tensors.items() if key.startswith(prefix)}
    write_folder(tmp_path, config, without(tensors, *layers))
    save_file(layers, tmp_path / file)
    if is_indexed:
        places = dict.fromkeys(tensors, "model.safetensors") | dict.fromkeys(layers, file)
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(load_models(EngineArgs(tmp_path, dtype="float32")).head, case.head)
    (tmp_path / file).unlink()  # the target does not need it
    assert load_models(EngineArgs(tmp_path)).head is None


def test_vllms_name_for_a_familys_mtp_means_mtp(reference):
    case = reference("qwen3.5-moe")
    pair = load_models(EngineArgs(case.head_folder, {"method": "qwen3_next_mtp"}, "float32"))
    assert (pair.config.method, pair.head.config) == ("mtp", case.head.config)
    with refused("unknown speculative method 'not_mtp'"):
        load_models(EngineArgs(case.head_folder, {"method": "not_mtp"}))


@pytest.mark.parametrize(
    ("name", "dialect", "borrowed"),
    [
        ("three-layers", "DeepSeek", ("embedding", "output layer")),
        ("qwen3.5-moe", "Qwen", ("embedding", "output layer")),
        ("clustered", "Gemma 4 assistant", ("embedding", "KV cache")),
    ],
)
def test_a_head_is_described_and_saved(reference, tmp_path, name, dialect, borrowed):
    case = reference(name)
    head, reading = read_head(case.head_folder, case.target)
    assert (reading.kind, reading.dialect, reading.borrowed) == ("MTP", dialect, borrowed)
    eaglejax.save(head, tmp_path / "saved")
    loaded = eaglejax.load_head(tmp_path / "saved", case.target)
    jax.tree.map(np.testing.assert_array_equal, loaded, head)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("one-layer", "model.layers.1.eh_proj.weight"),
        ("one-layer", "model.layers.1.shared_head.norm.weight"),
        ("one-layer", "model.layers.1.mlp.experts.3.up_proj.weight"),
        ("qwen3.5-moe", "mtp.pre_fc_norm_hidden.weight"),
        ("qwen3.5-moe", "mtp.layers.0.mlp.shared_expert_gate.weight"),
        ("assistant", "lm_head.weight"),
        ("clustered", "pre_projection.weight"),
        ("clustered", "model.embed_tokens.weight"),
        ("clustered", ORDERING),
    ],
)
def test_a_missing_misshapen_or_stray_tensor_is_named(reference, tmp_path, name, tensor):
    case, shown = reference(name), tensor.removeprefix("model.")
    config, tensors = read_folder(case.head_folder)
    faults = {
        f"'{shown}' is missing": without(tensors, tensor),
        f"'{shown}' has shape": tensors | {tensor: tensors[tensor][1:]},
        f"'{shown}s' of shape": tensors | {f"{tensor}s": tensors[tensor]},
    }
    for message, damaged in faults.items():
        with refused(message):
            eaglejax.load_head(write_folder(tmp_path, config, damaged), case.target)


@pytest.mark.parametrize(
    ("outer", "inner", "message"),
    [
        ({"backbone_hidden_size": 40}, {}, "one with a width of 40, not 48"),
        ({}, {"sliding_window": 6}, "reads 2 KV heads of size 8 with a window of 6, but"),
        ({}, {"num_key_value_heads": 1}, "reads 1 KV heads of size 8"),
        ({}, {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 64}, "must be 0"),
        ({"num_centroids": 7}, {}, "equal clusters of 64 tokens"),
        ({"centroid_intermediate_top_k": 9}, {}, "cannot choose 9"),
        ({"model_type": "other_assistant"}, {}, "'other_assistant' are not supported"),
    ],
)
def test_an_assistant_that_cannot_work_is_refused(reference, tmp_path, outer, inner, message):
    case = reference("clustered")
    config, tensors = read_folder(case.head_folder)
    write_folder(tmp_path, config | outer | {"text_config": config["text_config"] | inner}, tensors)
    with refused(message):
        eaglejax.load_head(tmp_path, case.target)


def test_clusters_must_hold_every_token_once(reference, tmp_path):
    case = reference("clustered")
    config, tensors = read_folder(case.head_folder)
    write_folder(tmp_path, config, tensors | {ORDERING: tensors[ORDERING] // 2})
    with refused(ORDERING, "each token id below 64 once"):
        eaglejax.load_head(tmp_path, case.target)


def test_what_an_mtp_head_cannot_do_is_refused(reference):
    glm, gemma, tokens = reference("one-layer"), reference("clustered"), np.ones((1, 4), np.int32)
    generate = partial(
        eaglejax.generate, glm.target, prompt_ids=tokens, prompt_lengths=[4], temperature=0
    )
    with refused("MTP heads cannot be trained"):
        eaglejax.head_loss(glm.head, glm.target, tokens, tokens)
    with refused("leave out aux_layers"):
        eaglejax.load_head(glm.head_folder, glm.target, aux_layers=[1])
    with refused("method is 'eagle3', but the head is 'mtp'"):
        generate(glm.head, speculative_config={"method": "eagle3"})
    with refused("needs a head"):
        generate(None, speculative_config={"method": "mtp"})
    with refused("made for another target", "but the target keeps 2 KV heads of size 16"):
        generate(gemma.head)
    with refused("made for another target", "layer count of 1, not 5"):
        eaglejax.load_head(glm.head_folder, gemma.target)
    with refused("is a draft head, not a target"):
        eaglejax.load_target(gemma.head_folder)
