"""A round of 32 nodes at Qwen3-8B's shapes, compiled for an H100."""

import math
import sys
from functools import partial

import jax
import pytest

from eaglejax import generate
from eaglejax.config import PLAIN
from eaglejax.decode.setup import ACCELERATOR
from eaglejax.decode.weight_format import Device
from eaglejax.engine.steps import ROUND, VERIFY
from eaglejax.measure.aot import AotEngine
from eaglejax.measure.devices import accelerator
from eaglejax.measure.hlo import Program
from eaglejax.measure.launches import own_launches
from eaglejax.measure.shapes import abstract_setup
from eaglejax.models.sharding import put
from eaglejax.ops.dispatch import HOPPER_JAX
from eaglejax.presets import read_config
from tests.short_presets import short_preset

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < HOPPER_JAX, reason="the kernels need a newer JAX"
)

FORMATS = {
    "12 bits": None,
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "4 bits": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
}


def engine_for(preset, card, **arguments):
    pair, options, _ = abstract_setup(preset, read_config(preset).arguments | arguments)
    return AotEngine(pair, options, accelerator("h100"), [card])


def assert_lean(report):
    assert [launch.kind for launch in report.launches.layers["attention"]].count("matmul") == 4
    assert len(report.launches.layers["attention"]) <= 11
    assert (report.copies, report.pools_in_place) == ([], True)


@pytest.mark.parametrize(
    ("format", "kv_cache_dtype"), [("12 bits", "auto"), ("FP8", "fp8"), ("4 bits", "auto")]
)
def test_a_round_is_one_program_of_few_kernels(format, kv_cache_dtype, tmp_path, card):
    preset = short_preset("qwen3-8b", tmp_path, FORMATS[format])
    engine = engine_for(preset, card, kv_cache_dtype=kv_cache_dtype)
    assert engine.calls([1], context=1024) == [(ROUND, 1)]
    report = engine.compile(ROUND, 1, context=1024)
    assert_lean(report)
    assert 0 < len(report.launches.level) <= 35
    assert not {"loop", "branch"} & {launch.kind for launch in report.launches.level}


def test_a_plain_step_has_no_more(tmp_path, card):
    engine = engine_for(short_preset("qwen3-8b", tmp_path), card)
    assert_lean(engine.compile(VERIFY, 1, context=1024, tree=PLAIN))


def test_generate_packs_before_its_loops_and_copies_nothing_inside_them(
    tmp_path, card, monkeypatch
):
    monkeypatch.setattr(Device, "of", lambda _: Device("cuda", accelerator("h100").memory))
    monkeypatch.setattr(sys.modules[generate.__module__], "device_defaults", lambda: ACCELERATOR)
    preset = short_preset("qwen3-8b", tmp_path)
    pair, _, _ = abstract_setup(preset, read_config(preset).arguments)
    placed = partial(put, sharding=jax.sharding.make_single_device_sharding(card))
    prompt = jax.ShapeDtypeStruct((1, 64), "int32")

    @jax.jit
    def rollout(target, head, ids):
        return generate(target, head, ids, [64], temperature=0, max_new_tokens=256)

    traced = rollout.trace(*jax.tree.map(placed, (pair.target, pair.head, prompt)))
    program = Program(traced.lower(lowering_platforms=("cuda",)).compile().as_text())
    *_, rounds = (each for each in program.computation() if each.operation == "while")
    (body,) = rounds.called("body")
    launched = [each for each in program.computation(body) if own_launches(program, each)]
    assert sum("streaming_matmul" in each.attributes for each in launched) >= 2 * 4
    largest = max(math.prod(shape) for each in launched for shape in each.shapes if each.fused)
    assert largest < 4096 * 4096 * 3 / 4  # the words of the smallest matrix
