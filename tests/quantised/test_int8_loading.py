"""`quantization="int8"`: what it rounds, to what, and what it refuses."""

import json
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaglejax
from eaglejax.checkpoint.quantised.rounding import apply_quantization, check_quantization
from eaglejax.checkpoint.tensors import QuantisedTensor
from eaglejax.checkpoint.weights import named_variables
from eaglejax.compile.key import describe
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from eaglejax.engine.weights import restored
from eaglejax.presets import DEFAULT_MODEL
from eaglejax.quantised import QuantisedWeight, quantise_to_int8
from eaglejax.utils.json_config import JsonConfig
from tests.checkpoint.test_lora import CONFIG, QUERY, TENSORS, factors, unmerged, write_adapter
from tests.goldens import golden
from tests.models.folders import refused, write_folder
from tests.quantised.int8 import dequantised, packed_of, weights_of


def values(packed):
    scales = np.repeat(np.asarray(packed.scales, np.float32), packed.group_size, -1)
    return np.asarray(packed.codes) * scales


@pytest.mark.parametrize(("width", "group"), [(64, 32), (48, 16), (40, 8), (7, 1)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_rounding_is_within_half_a_step_of_each_group(width, group, dtype):
    rng = np.random.default_rng(0)
    sizes = np.repeat(10.0 ** rng.uniform(-3, 3, (2, 200, width // group)), group, -1)
    weight = (rng.normal(size=sizes.shape) * sizes).astype(jnp.dtype(dtype))
    weight[0, 3] = 0
    packed, exact = quantise_to_int8(weight), weight.astype(np.float64)
    assert (packed.shape, packed.group_size) == (weight.shape, group)
    assert packed.nbytes == weight.size + 2 * weight.size // group
    errors, largest = (
        np.abs(x).reshape(-1, group).max(-1) for x in (values(packed) - exact, exact)
    )
    assert (errors <= largest / 252).all()  # half of 1/127, and the scale's own rounding
    np.testing.assert_array_equal(values(packed), dequantised(weight))


def test_every_matrix_is_rounded_and_nothing_else(int8, twin):
    for found, expected in zip(weights_of(int8), weights_of(twin), strict=True):
        assert isinstance(found, QuantisedWeight) == (expected.ndim == 2)
        np.testing.assert_array_equal(values(found) if expected.ndim == 2 else found, expected)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_pair_is_rounded_whole_and_float32_keeps_its_inputs(dtype):
    case = golden()
    speculation = {"model": case.folder / "head"}
    pair = load_models(EngineArgs(case.target_folder, speculation, dtype, quantization="int8"))
    matrices = [
        w for w in weights_of((pair.as_read("target"), pair.as_read("head"))) if w.ndim == 2
    ]
    assert {w.rounds_inputs for w in matrices} == {dtype == "auto"}
    sizes = [w.size for w in weights_of(case.head) if jnp.issubdtype(w.dtype, jnp.floating)]
    assert pair.reading.parameters == sum(sizes)
    assert 1 < pair.reading.bytes / sum(sizes) < 1.2


def test_float32_keeps_the_inputs_of_a_checkpoints_own_packed_weights():
    stored = quantise_to_int8(np.ones((2, 32), np.float32))
    held = apply_quantization({"w": QuantisedTensor.of(stored.shape, lambda: stored)}, None, False)
    assert not held["w"].read_quantised().rounds_inputs


def test_an_adapter_is_merged_before_rounding(tmp_path):
    base, update = write_folder(tmp_path / "base", CONFIG, TENSORS), factors(QUERY)
    adapter = write_adapter(tmp_path / "adapter", base, update)
    weight = eaglejax.load_target(adapter, quantization="int8").layers[0].self_attn.q_proj.weight
    merged = unmerged(QUERY, update, 3)
    np.testing.assert_allclose(values(weight[...]), merged, atol=np.abs(merged).max() / 250)


def test_a_head_is_rounded_only_on_request(int8):
    folder = golden().folder / "head"
    assert not packed_of(eaglejax.load_head(folder, int8))
    head = eaglejax.load_head(folder, golden().target, quantization="int8")
    assert not head.fc.weight[...].rounds_inputs
    expected = dequantised(golden().head.fc.weight[...])
    np.testing.assert_array_equal(values(head.fc.weight[...]), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantization": "int4"}, "did you mean 'int8'"),
        ({"quantization": "awq_marlin"}, "unknown quantization 'awq_marlin'"),
        ({"quantization": True}, "unknown quantization True"),
        ({"quantization": "awq"}, "is not quantised"),
        ({"quantization": "int8", "param_dtype": "float32"}, "param_dtype"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(arguments, message):
    with refused(message):
        eaglejax.load_target(golden().target_folder, **arguments)


def test_a_quantised_checkpoint_takes_only_its_own_name(tmp_path):
    folder = shutil.copytree(
        golden().folder / "head", tmp_path / "h", copy_function=shutil.copyfile
    )
    (folder / "config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": "awq"}})
    )
    check_quantization("awq", JsonConfig.read(folder / "config.json"), "it")
    for name in ("int8", "gptq"):
        with refused("quantised already, with 'awq'"):
            eaglejax.load_head(folder, golden().target, quantization=name)


def test_param_dtype_is_refused_for_a_quantised_checkpoint(tmp_path):
    folder = write_folder(
        tmp_path, CONFIG | {"quantization_config": {"quant_method": "awq"}}, TENSORS
    )
    with refused("param_dtype cannot apply"):
        eaglejax.load_target(folder, param_dtype="float32")


def test_saving_a_packed_model_is_refused_before_anything_is_written(int8, tmp_path):
    with refused("cannot write a quantised target"):
        eaglejax.save(int8, tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_the_compile_key_tells_formats_apart(int8):
    def key(weight):
        target = jax.tree.map(lambda each: each, int8)
        target.layers[1].mlp.down_proj.weight.set_value(weight)
        return frozenset(describe(target=target).items())

    held = jax.device_get(int8.layers[1].mlp.down_proj.weight[...])
    formats = [
        held,
        values(held),
        replace(held, codes=held.codes[:, ::2].view(np.uint8)),
        replace(held, codes=held.codes.view(jnp.float8_e4m3fn)),
        replace(held, scales=held.scales.repeat(2, -1)),
        replace(held, scales=held.scales.astype(np.float32)),
        replace(held, zeros=np.zeros(held.scales.shape, np.int8)),
        replace(held, order=np.arange(held.shape[1], dtype=np.int32)),
        replace(held, rounds_inputs=True),
    ]
    assert len(set(map(key, formats))) == len(formats)
    assert key(replace(held, codes=-held.codes)) == key(held)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case", ["llama-biases-tied", "qwen3-moe", "glm", "gemma4-shared", "gemma4-moe"]
)
def test_logits_equal_those_of_transformers_on_dequantised_weights(case, tmp_path):
    from tests.models.references import TOKENS, random_model, reference_logits, torch

    model = random_model(case)
    model.save_pretrained(tmp_path)
    target = eaglejax.load_target(tmp_path, "float32", quantization="int8")
    routers = ("mlp.gate.weight", "router.proj.weight")
    for name, variable in named_variables(target).items():
        weight = variable.get_value()
        assert isinstance(weight, QuantisedWeight) == (
            weight.ndim > 1 and not name.endswith(routers)
        )
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith(routers):
            weight.copy_(torch.tensor(dequantised(weight.numpy())))
    logits = jax.jit(lambda target: target(TOKENS))(target)
    np.testing.assert_allclose(logits, reference_logits(model), atol=2e-4)


@pytest.mark.exhaustive
def test_the_bundled_head_is_found_for_a_rounded_smollm2():
    pair = load_models(EngineArgs(DEFAULT_MODEL, quantization="int8"))
    assert packed_of(restored(pair.head))
    assert sum(weight.nbytes for weight in weights_of(restored(pair.target))) < 145e6
