"""A round of 32 nodes at Qwen3-8B's shapes, compiled for an H100."""

import jax
import pytest

from eaglejax.config import PLAIN
from eaglejax.engine.steps import ROUND, VERIFY
from eaglejax.measure.aot import AotEngine
from eaglejax.measure.devices import accelerator
from eaglejax.measure.shapes import abstract_setup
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
    assert [launch.kind for launch in report.launches.layer].count("matmul") == 4
    assert len(report.launches.layer) <= 11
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
