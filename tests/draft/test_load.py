import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.checkpoint.families import target_config
from eaglejax.checkpoint.files import open_checkpoint
from eaglejax.checkpoint.load import load_target
from eaglejax.draft.eagle.checkpoint import head_config
from eaglejax.draft.loading import locate
from eaglejax.draft.loading.load import config_from_json, load_head, read_head
from eaglejax.draft.loading.locate import named_target
from eaglejax.models.rope import LinearScaling, Rope
from eaglejax.utils.json_config import JsonConfig
from tests.draft.head_folders import (
    AUX_KEY,
    DRAFT_IDS,
    VOCABULARY,
    angelslim,
    biases,
    deepspec,
    eagle1_tensors,
    eagle3_tensors,
    flat,
    modelopt,
    old_speculators,
    original,
    specforge,
    speculators,
)
from tests.draft.test_head_variants import CASES as VARIANTS
from tests.models.folders import GOLDEN, VOCAB, layer_shapes, llama, refused, without, write_folder

TARGET_CONFIG, TARGET_TENSORS = llama(layers=10)
MIDLAYER, LAYERS = eagle3_tensors("midlayer"), eagle3_tensors("layers.0")
EAGLE1 = eagle1_tensors()
GOLDEN_CASES = sorted(path.parent.name for path in GOLDEN.glob("*/head"))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("target"), TARGET_CONFIG, TARGET_TENSORS)
    return load_target(folder, "float32")


@pytest.fixture
def read(target, tmp_path):
    def read(config, tensors=MIDLAYER, **options):
        return read_head(write_folder(tmp_path, config, tensors), target, **options)

    return read


def golden(case):
    """A golden case's target, and its head's config and tensors."""
    folder = GOLDEN / case
    target = load_target(folder / json.loads((folder / "expected.json").read_text())["target"])
    tensors = {name: tensor.read() for name, tensor in open_checkpoint(folder / "head").items()}
    return target, json.loads((folder / "head/config.json").read_text()), tensors


@pytest.mark.parametrize(
    ("dialect", "config", "tensors"),
    [
        ("original", original(), MIDLAYER),
        ("SpecForge", specforge(eagle_config={AUX_KEY: [1, 4, 6]}), MIDLAYER),
        ("SpecForge", specforge(), {f"model.{name}": x for name, x in MIDLAYER.items()}),
        ("speculators", speculators(), LAYERS),
        ("ModelOpt", modelopt({AUX_KEY: [1, 4, 6]}), without(LAYERS, "t2d")),
        ("ModelOpt", modelopt({AUX_KEY: []}), without(MIDLAYER, "t2d")),
        ("AngelSlim", angelslim(aux_hidden_states_layer_ids=[1, 4, 6]), MIDLAYER),
        ("DeepSpec", deepspec(num_target_layers=10), LAYERS),
    ],
)
def test_every_dialect_gives_the_same_head(read, dialect, config, tensors):
    head, reading = read(config, tensors)
    assert (reading.dialect, reading.kind, reading.borrowed) == (dialect, "EAGLE-3", ("embedding",))
    assert (reading.aux_layers, reading.ambiguous) == ((2, 5, 7), False)
    assert reading.parameters == sum(x.size for x in without(MIDLAYER, *VOCABULARY).values())
    np.testing.assert_array_equal(head.target_ids, DRAFT_IDS)
    assert head.config == head_config(original(), target_config(TARGET_CONFIG, "float32"))


@pytest.mark.parametrize(
    ("config", "tensors"),
    [
        (flat("LlamaForCausalLM", bias=False), EAGLE1),
        (flat("LlamaForCausalLM"), EAGLE1),
        ({"model_type": "eagle", "eagle_fc_bias": False, "model": flat("Any")}, EAGLE1),
        (old_speculators(), eagle1_tensors("transformer", "fusion_fc")),
    ],
)
def test_eagle1_dialects(read, config, tensors):
    head, reading = read(config, tensors)
    assert (reading.kind, reading.borrowed) == ("EAGLE-1/2", ("embedding", "output layer"))
    assert reading.aux_layers == reading.other_readings == ()
    np.testing.assert_array_equal(head.fc.weight[...], EAGLE1["fc.weight"])


@pytest.mark.parametrize(
    ("keys", "layers", "ambiguous", "others"),
    [
        ({}, (2, 5, 7), False, [(3, 6, 8), (1, 4, 6)]),
        ({AUX_KEY: [4, 7, 10]}, (4, 7, 10), False, [(3, 6, 9), (2, 5, 7)]),
        ({AUX_KEY: [1, 4, 6]}, (1, 4, 6), True, [(2, 5, 7), (0, 3, 5)]),
        ({"eagle_config": {AUX_KEY: [1, 3, 9]}}, (2, 4, 10), True, [(1, 3, 9), (2, 5, 7)]),
        (
            {"eagle_config": {AUX_KEY: [2, 4, 8]}},
            (2, 4, 8),
            True,
            [(3, 5, 9), (1, 3, 7), (2, 5, 7)],
        ),
        ({"eagle_config": {AUX_KEY: [4, 7, 10]}}, (4, 7, 10), False, [(3, 6, 9), (2, 5, 7)]),
        ({"target_layer_ids": [2, 4, 8]}, (3, 5, 9), False, [(4, 6, 10), (2, 4, 8), (2, 5, 7)]),
        ({"aux_hidden_state_layer_ids": [4, 7, 10]}, (4, 7, 10), False, [(3, 6, 9), (2, 5, 7)]),
    ],
)
def test_aux_layer_numbering(read, keys, layers, ambiguous, others):
    _, reading = read(specforge(**keys))
    assert (reading.aux_layers, reading.ambiguous) == (layers, ambiguous)
    assert list(reading.other_readings) == others


def test_the_user_s_aux_layers_win_and_are_logged(read, caplog):
    with caplog.at_level(logging.INFO, "eaglejax"):
        head, reading = read(specforge(eagle_config={AUX_KEY: [1, 3, 99]}), aux_layers=[0, 1, 10])
    assert (head.config.aux_layers, reading.ambiguous) == ((0, 1, 10), False)
    assert "[0, 1, 10]" in caplog.text


@pytest.mark.parametrize(
    ("layers", "cause"),
    [([1, 2, 11], "out of range"), ([-1], "at least 0"), ([1, 2], "reads 3"), ("1", "a list")],
)
def test_unusable_aux_layers(read, layers, cause):
    with refused(cause):
        read(specforge(), aux_layers=layers)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"target_layer_ids": [1, 4, 9]}, {}, "cannot name the last layer"),
        ({"num_target_layers": 12}, {}, "layer count of 12"),
        ({"architectures": ["Gemma4Eagle3Model"]}, {}, "Gemma4Eagle3Model"),
        ({}, without(eagle3_tensors("layers.1"), *LAYERS), "later layers also read the embedding"),
    ],
)
def test_deepspec_heads_that_cannot_run_are_refused(read, keys, tensors, cause):
    with refused(cause):
        read(deepspec(**keys), LAYERS | tensors)


def test_eagle1_takes_no_aux_layers(read):
    with refused("final state"):
        read(old_speculators(), EAGLE1, aux_layers=[1])


@pytest.mark.parametrize(
    "misleading",
    [
        {"num_hidden_layers": 36},
        {"tie_word_embeddings": True},
        {"head_dim": 80},
        {"head_dim": 5},
        {"layer_types": ["full_attention", "linear_attention"]},
        {"model": "the name of its target"},
        {"draft_vocab_size": 32000},
        {"draft_vocab_size": None},
        {"model_type": "qwen3"},
        {"attention_bias": True, "mlp_bias": True, "bias": True},
        {"sliding_window": 4, "use_sliding_window": False},
    ],
)
def test_tensors_overrule_a_misleading_config(read, misleading):
    assert read(original(**misleading))[0].config == read(original())[0].config


def test_tensors_reveal_what_the_config_leaves_out(read):
    extra = {f"fc_norm.{i}.weight": (32,) for i in range(3)} | {"embed_tokens.weight": (VOCAB, 16)}
    extra |= layer_shapes("layers.1", 16)
    extra |= biases(layer_shapes("midlayer", 16) | extra, "mlp")
    head, reading = read(
        specforge(hidden_size=16, norm_output=True), eagle3_tensors(width=16, extra=extra)
    )
    assert (reading.kind, reading.borrowed) == ("EAGLE-3.1", ())
    assert (head.config.target_hidden_size, len(head.layers)) == (32, 2)


def test_a_full_vocabulary_ignores_its_unfilled_maps(read):
    unfilled = {"d2t": np.zeros(VOCAB, int), "t2d": np.zeros(VOCAB, bool)}
    head, _ = read(original(draft_vocab_size=VOCAB), eagle3_tensors(reduced=False) | unfilled)
    assert head.d2t is None


def test_the_original_code_ignores_theta_when_it_scales(read):
    keys = {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}
    assert read(original(**keys))[0].config.layers[0].rope == Rope(10_000, LinearScaling(2))
    assert read(specforge(**keys))[0].config.layers[0].rope == Rope(500, LinearScaling(2))


def test_dynamic_scaling_runs_as_plain_rope(read, caplog):
    keys = {"rope_theta": 500, "rope_scaling": {"type": "dynamic", "factor": 2}}
    assert read(original(**keys))[0].config.layers[0].rope == Rope(10_000)
    assert "dynamic" in caplog.text
    version_5 = {"rope_type": "dynamic", "factor": 2, "rope_theta": 500}
    assert read(specforge(rope_parameters=version_5))[0].config.layers[0].rope == Rope(500)


def test_modelopt_s_yarn_is_followed_aloud(read, caplog):
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 2048}
    assert read(modelopt(rope_scaling=yarn))[0].config.layers[0].rope.scaling.factor == 32
    assert "YaRN" in caplog.text


@pytest.mark.parametrize(
    "keys", [{AUX_KEY: [1, 4, 9]}, {"eagle_config": {AUX_KEY: [0, 3, 8], "norm_output": True}}]
)
def test_a_config_nested_under_model_reads_the_same(read, keys):
    head, reading = read(specforge(**keys))
    nested_head, nested_reading = read({"model_type": "eagle", "model": specforge(**keys)})
    assert (nested_head.config, nested_reading) == (head.config, reading)


def test_speculators_trainer_ignores_its_target_width(read):
    config = speculators(architectures=["Eagle3DraftModel"], target_hidden_size=4096)
    head, reading = read(config, LAYERS)
    assert (head.config.target_hidden_size, reading.dialect) == (32, "speculators")


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (None, "'fc.weight' is missing (expected shape [16, 96])"),
        (95, "[16, 95], expected [16, 96]"),
        (64, "reads 2 target states"),
        (120, "width of 40, not 32"),
    ],
)
def test_a_narrow_head_with_no_stated_width_names_its_real_fault(read, inputs, cause):
    extra = {"embed_tokens.weight": (VOCAB, 16), "fc.weight": (16, inputs or 1)}
    tensors = eagle3_tensors(width=16, extra=extra)
    with refused(cause):
        read(specforge(hidden_size=16), tensors if inputs else without(tensors, "fc.weight"))


def test_an_unstated_residual_flag_is_guessed_aloud(read, caplog):
    head, _ = read(speculators(norm_before_residual=None), LAYERS)
    assert head.config.norm_before_residual
    assert "norm_before_residual" in caplog.text


def assert_each_loss_is_noticed(target, config, tensors, folder):
    for name in tensors:
        write_folder(folder, config, without(tensors, name))
        part = {"embed_tokens.weight": "embedding", "lm_head.weight": "output layer"}.get(name)
        if name.startswith(("t2d", "transformer.input_layernorm.", "confidence_head.")):  # optional
            load_head(folder, target)
        elif name == "fc.bias" and "bias" not in config:
            assert load_head(folder, target).fc.bias is None
            with refused(name):
                load_head(
                    write_folder(folder, config | {"bias": True}, without(tensors, name)), target
                )
        elif part and can_borrow(name, config, tensors, target):
            assert part in read_head(folder, target)[1].borrowed
        else:
            with refused(name):
                load_head(folder, target)
    stray = {"layers.1.stray.weight": np.ones((2, 3), np.float32)}
    with refused("'layers.1.stray.weight'", "[2, 3]"):
        load_head(write_folder(folder, config, tensors | stray), target)


def can_borrow(name, config, tensors, target):
    lent = name != "lm_head.weight" or "d2t" not in tensors or "speculators_config" in config
    return lent and tensors[name].shape[1] == target.config.hidden_size


@pytest.mark.parametrize("case", GOLDEN_CASES)
def test_each_lost_tensor_of_a_golden_head_is_borrowed_or_named(case, tmp_path):
    assert_each_loss_is_noticed(*golden(case), tmp_path)


@pytest.mark.parametrize("case", VARIANTS)
def test_each_lost_tensor_of_a_variant_is_borrowed_or_named(case, target, tmp_path):
    assert_each_loss_is_noticed(target, *VARIANTS[case][:2], tmp_path)


@pytest.mark.parametrize("name", MIDLAYER)
def test_a_misshapen_tensor_is_named_with_both_shapes(read, name):
    cut = MIDLAYER[name][: len(MIDLAYER[name]) // 2]
    with refused(repr(name), str(list(cut.shape)), str(list(MIDLAYER[name].shape))):
        read(specforge(), MIDLAYER | {name: cut})


@pytest.mark.parametrize(
    ("maps", "cause"),
    [
        ({"d2t": DRAFT_IDS}, "must hold offsets"),
        ({"d2t": np.zeros(24, int)}, "different tokens"),
        ({"d2t": np.float32(VOCABULARY["d2t"])}, "must hold integers"),
    ],
)
def test_a_wrong_vocabulary_map(read, maps, cause):
    with refused("d2t", cause):
        read(specforge(), MIDLAYER | maps)


@pytest.mark.parametrize(
    ("config", "extra", "cause"),
    [
        (modelopt({"parallel_draft_step": 4}), None, "parallel_draft_step"),
        (flat("Eagle3DeepseekV2ForCausalLM"), None, "MLA"),
        (specforge(kv_lora_rank=512), None, "MLA"),
        (modelopt(quantization_config={"quant_algo": "FP8"}), None, "quantised weights ('FP8')"),
        (modelopt(), "fc.weight_scale", "quantised"),
        (modelopt({"use_mtp_layernorm": True}), None, "use_mtp_layernorm"),
        (speculators(speculators_model_type="mlp"), None, "'mlp'"),
        (speculators({"model_type": "gemma2"}), None, "'gemma2'"),
        (specforge(fc_norm=True, norm_before_fc=True), None, "exclude each other"),
    ],
)
def test_heads_that_cannot_run_are_refused_by_name(read, config, extra, cause):
    with refused(cause):
        read(config, MIDLAYER | ({extra: np.ones(1)} if extra else {}))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"target_hidden_size": 64}, "width of 64, not 32"),
        ({"vocab_size": 50}, "vocabulary of 50, not 40"),
        ({"target_num_hidden_layers": 30}, "layer count of 30, not 10"),
        ({AUX_KEY: [2, 16, 29]}, "out of range for a target of 10 layers"),
    ],
)
def test_a_head_for_another_target(read, keys, cause):
    with refused(cause):
        read(specforge(**keys))


@pytest.mark.parametrize("case", ["eagle1-bias", "eagle3-original", "eagle3-narrow"])
def test_a_golden_head_on_a_narrower_target(case):
    with refused("another target", "width of 64, not 48"):
        load_head(GOLDEN / case / "head", load_target(GOLDEN / "targets/qwen3"))


def test_a_target_is_not_a_head(read):
    with refused("not an EAGLE head"):
        read(TARGET_CONFIG, TARGET_TENSORS)


@pytest.mark.cpu_only  # the rules differ by device
@pytest.mark.parametrize(
    ("option", "stored", "held"),
    [
        ("auto", "bfloat16", "bfloat16"),
        ("auto", "float16", "float32"),
        ("float32", "bfloat16", "float32"),
        ("bfloat16", "float16", "bfloat16"),
    ],
)
def test_dtypes_beside_a_bfloat16_checkpoint(tmp_path, option, stored, held):
    def cast(tensors, dtype):
        return {name: array.astype(jnp.dtype(dtype)) for name, array in tensors.items()}

    write_folder(tmp_path / "target", TARGET_CONFIG, cast(TARGET_TENSORS, "bfloat16"))
    write_folder(tmp_path / "head", specforge(), cast(MIDLAYER, stored) | VOCABULARY)
    target = load_target(tmp_path / "target", option)
    head = load_head(tmp_path / "head", target)
    assert head.config.dtype == target.config.dtype
    assert {leaf.dtype.name for leaf in jax.tree.leaves(head)} == {held, "int32"}


@pytest.mark.parametrize("case", GOLDEN_CASES)
def test_a_config_alone_gives_the_same_shape(case):
    target, config, _ = golden(case)
    alone = config_from_json(JsonConfig(config), target.config)
    loaded = load_head(GOLDEN / case / "head", target)
    assert without(vars(alone), "own_embedding") == without(vars(loaded.config), "own_embedding")


def test_the_bundled_head_is_chosen_by_the_target_s_shape(target, tmp_path, monkeypatch):
    monkeypatch.setattr(locate, "BUNDLED", tmp_path)
    keys = {"target_hidden_size": 32, "target_num_hidden_layers": 9}
    write_folder(tmp_path / "other", specforge(**keys), MIDLAYER)
    with refused("no head is bundled", "10 layers"):
        load_head(None, target)
    write_folder(tmp_path / "right", specforge(**keys | {"target_num_hidden_layers": 10}), MIDLAYER)
    assert read_head(None, target)[1].folder == str(tmp_path / "right")


def test_only_a_speculators_head_names_its_target(tmp_path):
    qwen3 = str((GOLDEN / "targets/qwen3").resolve())
    assert named_target(GOLDEN / "eagle3-speculators/head") == qwen3
    assert named_target(GOLDEN / "eagle3-specforge/head") is None
    assert named_target(tmp_path) is None
    assert named_target(write_folder(tmp_path, speculators(), LAYERS)) == "some/target"
