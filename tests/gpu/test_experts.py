"""Hopper's kernels for experts, and whole layers of them, through the real compiler with no GPU."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from eaglejax.config import PLAIN
from eaglejax.engine.steps import VERIFY
from eaglejax.measure import aot
from eaglejax.measure.devices import accelerator, compile_only_devices
from eaglejax.measure.shapes import abstract_setup
from eaglejax.ops import dispatch
from eaglejax.ops.matmul.streaming_tiling import MULTIPROCESSORS, GroupedTiling
from eaglejax.ops.matmul.streaming_weight import Format
from eaglejax.ops.moe import hopper, routing
from eaglejax.presets import read_config
from tests.short_presets import short_preset

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < dispatch.HOPPER_JAX, reason="the kernels need a newer JAX"
)

FORMATS = [
    Format("bfloat16", 704),
    Format("12bit", 2048),
    Format("fp8", 2048),
    Format("fp8", 2048, 128),
    Format("int8", 2048, 32),
    Format("int4", 2048, 32, has_zeros=True),
]


@pytest.mark.parametrize(
    ("rows", "activation", "splits"), [(8, "silu", 1), (8, None, 2), (32, "gelu_tanh", 1)]
)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_all_narrow_programs_are_resident(kernel_registers, format, rows, activation, splits):
    tiling = GroupedTiling.choose(rows, format, tiles=4)
    case = hopper.MatmulCase.of(format, activation, replace(tiling, splits=splits))
    assert tiling.programs // MULTIPROCESSORS * 128 * kernel_registers(case.kernel, case) <= 2**16


@pytest.mark.parametrize(("rows", "activation"), [(64, "silu"), (128, None), (256, "silu")])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_the_wide_kernel_starts_with_the_registers_that_it_shares_out(
    kernel_registers, format, rows, activation
):
    from eaglejax.pallas.streaming import wide

    case = hopper.MatmulCase.of(format, activation, GroupedTiling.choose(rows, format, tiles=4))
    shared_out = wide.FETCHING_REGISTERS + wide.WORKERS * wide.WORKING_REGISTERS
    assert kernel_registers(case.kernel, case) * (wide.WORKERS + 1) == shared_out


@pytest.mark.parametrize(
    "case",
    [
        routing.Case(routing.Rule(10), 2048, 512, False, "bfloat16"),
        routing.Case(routing.Rule(4, scale=1.8), 2048, 64, True, "bfloat16"),
        routing.Case(routing.Rule(8, True, 2.5, 8, 4), 7168, 256, True, "float32"),
        hopper.BlocksCase(2048, 10, 512, 16),
        hopper.BlocksCase(7168, 8, 48, 8),
    ],
    ids=str,
)
def test_routing_and_grouping_do_not_spill(kernel_registers, case):
    assert kernel_registers(case.kernel, case) < 256


def compiled_layer(preset, batch, tree, monkeypatch, **arguments):
    """Compile a step. Return its report, and what a layer with experts launches."""
    texts, kind, parse = [], accelerator("h100"), aot.Program
    monkeypatch.setattr(aot, "Program", lambda text: texts.append(text) or parse(text))
    devices = compile_only_devices(kind, arguments.get("tensor_parallel_size", 1))
    with jax.sharding.use_abstract_mesh(
        jax.sharding.Mesh(np.array(devices), "model").abstract_mesh
    ):
        pair, options, _ = abstract_setup(preset, read_config(preset).arguments | arguments)
        report = aot.AotEngine(pair, options, kind, devices).compile(VERIFY, batch, 1024, tree)
    (layer,) = (each for name, each in report.launches.layers.items() if "experts" in name)
    program = parse(texts[-1])
    return report, [program[each.name] for each in layer]


def assert_all_in_mosaic(report, layer):
    own = [each for each in layer if "mosaic_gpu" in each.attributes]
    names = "route_tokens", "group_rows_by_expert", "experts_product"
    assert [sum(name in each.source for each in own) for name in names] == [1, 1, 2]
    assert not [each for each in layer if re.search("sort|top_k|while", each.source)]
    assert report.copies == []


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}


@pytest.mark.parametrize(
    ("name", "batch", "tree"), [("glm-4.7-flash", 1, PLAIN), ("deepseek-v3", 16, None)]
)
def test_experts_take_at_most_11_kernels_of_a_layer(name, batch, tree, tmp_path, monkeypatch):
    """They run from the norm after attention to the weighted sum, which opens the next layer."""
    compiled = compiled_layer(short_preset(name, tmp_path), batch, tree, monkeypatch)
    assert_all_in_mosaic(*compiled)
    sources = [each.source for each in compiled[-1]]
    norm = max(index for index, source in enumerate(sources) if "add_norm" in source)
    assert len(sources[norm:]) + 1 <= 11


@pytest.mark.parametrize(
    ("name", "quantization", "arguments"),
    [
        ("qwen3-30b-a3b", None, {"weight_format": "stored"}),
        ("qwen3-30b-a3b", AWQ, {"tensor_parallel_size": 2}),
        ("gemma-4-26b-a4b", None, {"tensor_parallel_size": 2}),
    ],
    ids=["stored", "4 bits on a mesh", "12 bits on a mesh"],
)
def test_other_formats_and_meshes(name, quantization, arguments, tmp_path, monkeypatch):
    preset = short_preset(name, tmp_path, quantization)
    assert_all_in_mosaic(*compiled_layer(preset, 1, PLAIN, monkeypatch, **arguments))
