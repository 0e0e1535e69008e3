"""What `eaglejax compile` makes of quantised weights. tests/gpu runs it through a real compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.checkpoint.load import load_target
from eaglejax.errors import EaglejaxError
from eaglejax.measure.aot import AotEngine
from eaglejax.measure.bounds import Workload
from eaglejax.measure.devices import accelerator
from eaglejax.measure.hlo import Program
from eaglejax.measure.shapes import abstract_models, abstract_setup, randomised
from eaglejax.models.sharding import bytes_on_each_device
from eaglejax.presets import read_config
from eaglejax.quantised import QuantisedWeight
from tests.goldens import golden
from tests.pallas.cases import ON_GPU
from tests.pallas.lowered import H100, TPUS, mesh_of_one
from tests.pallas.packed_cases import FP8, Format
from tests.short_presets import short_preset

QWEN3_LAYER, QWEN3_TABLE = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288), 151_936 * 4096


def plain_step(preset, **options):
    target = abstract_models(preset, None, "bfloat16", **options).target
    return target, Workload(None, 1, batch=1, context=1).plain(target)


def test_a_checkpoints_bytes_and_flops_are_as_by_hand(tmp_path):
    target, step = plain_step(short_preset("qwen3-8b-awq", tmp_path))
    layers = 2 * QWEN3_LAYER * (1 / 2 + (4 + 1) / 128)  # a scale and a zero for each group
    assert bytes_on_each_device(target) == pytest.approx(layers + 4 * QWEN3_TABLE, rel=1e-4)
    assert step.bytes == pytest.approx(layers + 2 * QWEN3_TABLE, rel=1e-4)
    assert step.flops == pytest.approx(2 * (2 * QWEN3_LAYER + QWEN3_TABLE), rel=1e-4)


def test_int8_rounds_the_experts_but_not_their_router(tmp_path):
    preset = short_preset("qwen3-30b-a3b", tmp_path)
    (_, wide), (target, narrow) = plain_step(preset), plain_step(preset, quantization="int8")
    assert narrow.flops == wide.flops
    assert narrow.bytes / wide.bytes == pytest.approx((1 + 2 / 32) / 2, rel=2e-3)
    assert not isinstance(target.layers[0].mlp.gate.weight.get_value(), QuantisedWeight)


@pytest.mark.exhaustive
@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_rounding_has_the_shapes_that_loading_gives(tmp_path, quantization):
    folder = golden().target_folder
    (config := tmp_path / "own.json").write_text(
        f'{{"shapes": {{"target": {(folder / "config.json").read_text()}}}}}'
    )
    shaped = abstract_models(str(config), None, "bfloat16", quantization=quantization).target
    loaded = load_target(folder, "bfloat16", quantization=quantization)
    first, second = ([(x.shape, x.dtype) for x in jax.tree.leaves(m)] for m in (shaped, loaded))
    assert first == second


@pytest.mark.parametrize(
    ("preset", "quantization", "cause"),
    [
        ("qwen3-8b-awq", "int8", "quantised already, with 'awq'"),
        ("qwen3-8b", "awq", "not quantised"),
        ("qwen3-8b", "int9", "did you mean 'int8'"),
    ],
)
def test_an_option_that_does_not_suit_is_refused(preset, quantization, cause):
    with pytest.raises(EaglejaxError, match=cause):
        abstract_setup(preset, {"quantization": quantization})


def test_unpacking_one_matrix_of_a_stack_is_found():
    def read(function):
        return Program(
            jax.jit(function).lower(np.ones((4, 30, 16), np.int8), 1).compile().as_text()
        )

    assert read(lambda stack, expert: stack[expert].astype(jnp.float32)).unpackings({30 * 16})
    assert not read(lambda stack, expert: stack[expert]).unpackings({30 * 16})


@pytest.mark.exhaustive
@pytest.mark.parametrize("codes", ["int4", "int8", FP8])
def test_noise_keeps_states_near_1(codes):
    weight = randomised(Format(codes, zeros=True, order=True).shapes())
    assert 0.3 < np.linalg.norm(weight.astype("float32"), axis=1).mean() < 3


@pytest.mark.exhaustive
@pytest.mark.skipif(ON_GPU, reason="a real card would stand for the one that is named")
@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize(("name", "device"), [("h100", H100), ("v5e", TPUS["v5e"])])
@pytest.mark.parametrize(
    ("preset", "quantization"), [("qwen3-8b-awq", None), ("qwen3-30b-a3b", "int8")]
)
def test_a_round_lowers(tmp_path, name, device, preset, quantization):
    config = short_preset(preset, tmp_path)
    arguments = read_config(config).arguments | {"quantization": quantization}
    pair, options, _ = abstract_setup(config, arguments)
    assert isinstance(pair.head.fc.weight.get_value(), QuantisedWeight) == (quantization == "int8")
    engine = AotEngine(pair, options, accelerator(name), jax.devices()[:1])
    engine.abstract_mesh = mesh_of_one(device)
    texts = [engine.lower(*call).as_text() for call in engine.calls([1], context=1024)]
    assert 'name = "packed_product"' in texts[-1]
