"""Quantised weights through the real compiler. Each card is described, and none is present."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from eaglejax.measure.devices import accelerator, compile_only_devices
from eaglejax.measure.hlo import Program
from tests.short_presets import short_preset

FP8 = "float8_e4m3fn"
# Codes, the size of a group, and whether there are zeros and an order.
FORMATS = {
    "int4 groups": ("int4", 128, True),
    "int4 channels": ("int4", None, False),
    "int8 groups": ("int8", 32, False),
    "int8 channels": ("int8", None, False),
    "FP8 blocks": (FP8, 128, False),
    "FP8 channels": (FP8, None, False),
}
FUSED = {("h100", "int8 channels"), ("h100", "FP8 channels"), ("a100", "int8 channels")}
WIDTH = 4096


def report(config, device, *flags):
    """In a process of its own, as it fixes JAX's platform."""
    command = "-m", "eaglejax", "compile", "--json", "--config", config, "--device", device
    return json.loads(subprocess.check_output([sys.executable, *command, *flags]))


def test_a_4_bit_qwen3_8b_round_has_temporaries_under_5_percent_of_its_weights():
    found = report("qwen3-8b-awq", "h100")
    (step,) = found["steps"]
    temporaries = step["temporary_bytes"]
    print(f"temporaries of {temporaries:,} bytes, beside weights of {found['weight_bytes']:,}")
    assert temporaries < 0.05 * found["weight_bytes"]
    assert step["copies"] == []
    assert step["attention_kernels"] == 36 + 1
    assert step["product_kernels"] >= 36 * 4


@pytest.mark.parametrize(
    ("preset", "flags"),
    [
        ("qwen3-8b-awq", ("--tensor-parallel-size", "2")),
        # The states of 128 sequences would have the router's shape, and pass for a copy of it.
        ("qwen3-30b-a3b", ("--quantization", "int8", "--max-num-seqs", "48")),
    ],
)
def test_the_kernel_serves_a_mesh_and_experts(tmp_path, preset, flags):
    steps = report(short_preset(preset, tmp_path), "a100", *flags)["steps"]
    assert [step["copies"] for step in steps] == [[]]
    assert steps[-1]["product_kernels"] >= 2 * 6


def test_a_t4_is_seen_to_unpack_every_matrix_but_holds_less_than_a_layer(tmp_path):
    verify = report(short_preset("qwen3-8b-awq", tmp_path), "t4")["steps"][-1]
    assert verify["product_kernels"] == 0
    assert len(verify["copies"]) >= 2 * 4  # one instruction may unpack q, k and v
    assert verify["temporary_bytes"] < 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)


def compiled_loop(card, name, rows=32, dtype="bfloat16", layers=1, width=WIDTH):
    """A chain of matmuls in a loop, out of which XLA might move the widening."""
    (device,) = compile_only_devices(accelerator(card), 1)  # before anything starts a back end
    import jax

    from eaglejax.compile.options import GPU_OPTIONS
    from eaglejax.ops.matmul import project
    from tests.pallas.packed_cases import Format

    def chain(x, weights):
        for weight in weights:
            (x,) = project(x, weight)
        return x

    def loop(x, weights):
        return jax.lax.while_loop(lambda x: x[0, 0] < 1, partial(chain, weights=weights), x)

    codes, group, extras = FORMATS[name]
    weight = Format(codes, width, width, group, extras, extras).shapes()
    mesh = jax.sharding.Mesh(np.array([device]), ("model",))
    whole = jax.sharding.SingleDeviceSharding(device)
    arguments = jax.ShapeDtypeStruct((rows, width), dtype), [weight] * layers
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(loop, compiler_options=GPU_OPTIONS).trace(
            *jax.tree.map(lambda part: part.update(sharding=whole), arguments)
        )
        compiled = traced.lower(lowering_platforms=("cuda",)).compile()
    return Program(compiled.as_text()), compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(("rows", "dtype"), [(1, "bfloat16"), (200, "bfloat16"), (32, "float32")])
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("card", ["h100", "a100"])
def test_no_format_is_copied(card, name, rows, dtype):
    program, temporaries = compiled_loop(card, name, rows, dtype)
    assert program.kernels(named="packed_product") == ((card, name) not in FUSED)
    assert program.unpackings({WIDTH**2}) == []
    assert temporaries < WIDTH**2


@pytest.mark.parametrize("name", ["int4 channels", "int8 channels", "FP8 channels"])
@pytest.mark.parametrize("card", ["h100", "l4"])
@pytest.mark.parametrize("width", [3584, 4002, 4032])
def test_nor_at_an_awkward_width(card, name, width):
    assert compiled_loop(card, name, 7, "float16", width=width)[1] < width**2 / 2


@pytest.mark.parametrize("name", ["int4 groups", "int8 channels", "FP8 blocks"])
def test_a_t4_keeps_one_copy_alive(name):
    program, temporaries = compiled_loop("t4", name, dtype="float16", layers=4)
    assert len(program.unpackings({WIDTH**2})) == 4
    assert 1 <= temporaries / (2 * WIDTH**2) < 1.5


@pytest.mark.parametrize("name", ["int4 groups", "int8 groups", "FP8 blocks"])
def test_the_kernels_trial_compiles(name, card):
    """Otherwise every start on a real card would fall back."""
    import jax

    from eaglejax.compile.options import GPU_OPTIONS
    from eaglejax.ops import selftest
    from eaglejax.ops.matmul import quantised_kernel
    from eaglejax.pallas import matmul_triton
    from tests.pallas.packed_cases import Format

    codes, group, zeros = FORMATS[name]
    x = jax.ShapeDtypeStruct((32, WIDTH), "bfloat16")
    weight = Format(codes, WIDTH, WIDTH, group, zeros).shapes()
    case = quantised_kernel.Case.of(matmul_triton, x, weight, x.dtype)
    placed = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(card))
    arguments = jax.tree.map(lambda x: placed(x.shape, x.dtype), (np.int32(2), *case.arguments()))
    assert not Program(selftest._compiled(case.reference, arguments, {}).as_text()).kernels()
    kernel = partial(matmul_triton.multiply, dtype=x.dtype, tiling=case.tiling)
    assert Program(selftest._compiled(kernel, arguments, GPU_OPTIONS).as_text()).kernels() == 1
