"""The TPU's kernel for quantised matrices and experts: interpreted, lowered and self-tested."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from eaglejax.cpu import native
from eaglejax.ops import selftest
from eaglejax.ops.matmul import project, quantised_kernel
from eaglejax.ops.moe import kernel as experts_kernel
from eaglejax.pallas import matmul_tpu, moe_tpu
from tests.pallas.lowered import TPUS, assert_fits, mesh_of_one, tpu_kernels
from tests.pallas.packed_cases import FP8, Format, assert_product, inputs

slow = partial(pytest.param, marks=pytest.mark.exhaustive)


def simulated(**settings):
    """On a TPU the real kernel runs. In the simulator, memory that is never written holds NaN."""
    return jax.default_backend() != "tpu" and pltpu.InterpretParams(**settings)


@pytest.mark.parametrize(
    ("form", "rows", "dtype", "out_dtype"),
    [
        (Format(inputs=2304, group=128, zeros=True, order=True), 5, "bfloat16", "float32"),
        (Format(FP8, outputs=600, inputs=1152, group=128), 1, "float32", "float32"),
        (Format(inputs=320, group=32, zeros=True), 260, "float32", "float32"),
        slow(Format("int8", group=32, scales="bfloat16"), 17, "bfloat16", "bfloat16"),
        slow(Format("int8", group=32, zeros=True), 70, "float32", "float32"),
        slow(Format("int8", inputs=1152, group=384, zeros=True), 3, "float32", "float32"),
        slow(Format("int8", inputs=288, group=96), 3, "bfloat16", "float32"),
        slow(Format(inputs=1330, group=None, zeros=True), 3, "float32", "float32"),
        slow(Format(FP8, inputs=200, group=None), 260, "bfloat16", "bfloat16"),
    ],
    ids=str,
)
def test_the_kernel_agrees_with_numpy(form, rows, dtype, out_dtype):
    (weight, matrix), x = form.random(), inputs(rows, form.inputs, dtype=dtype)
    y = jax.jit(partial(matmul_tpu.multiply, dtype=out_dtype, interpret=simulated()))(x, weight)
    assert y.dtype == out_dtype
    assert_product(y, x, matrix)


@pytest.mark.parametrize(
    ("counts", "form", "reads"),
    [
        ([0, 20, 0, 3, 30], Format(zeros=True), 3),
        ([0, 1, 0, 0, 0, 2, 1], Format(FP8, group=128), 2),
        slow([16, 1, 15, 1], Format("int8", group=None), 3),
        slow([0, 0, 2], Format("int8", group=32), 1),
    ],
    ids=str,
)
def test_experts_agree_with_numpy_and_only_those_with_rows_are_read(counts, form, reads):
    """The last count is of rows that are no expert's. A block holds 16 rows."""
    steps, owners = [], np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    weights, matrices = zip(*map(form.random, range(len(counts) - 1)), strict=True)
    stack = jax.tree.map(lambda *parts: np.stack(parts), *weights)
    stack.scales[np.equal(counts[:-1], 0)] = np.nan
    x = inputs(len(owners), form.inputs, dtype="bfloat16")
    recording = simulated(grid_point_recorder=lambda t, at, _: steps.append(at) or t)
    settings = {"tiling": moe_tpu.Tiling.of(x, stack, 1), "interpret": recording}
    y = np.asarray(
        jax.jit(partial(moe_tpu.multiply, dtype="float32", **settings))(x, owners, stack)
    )
    for expert, matrix in enumerate([*matrices, 0 * matrices[0]]):
        assert_product(y[owners == expert], x[owners == expert], matrix)
    assert not recording or len(steps) == reads


def lowered(function, *shapes, chip="v5e", **jit):
    with jax.sharding.use_abstract_mesh(jit.pop("mesh", mesh_of_one(TPUS[chip]))):
        return jax.jit(function, **jit).trace(*shapes).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("chip", "form", "rows", "dtype"),
    [
        ("v5e", Format("int4", 4096, 12288, 128, zeros=True), 32, "bfloat16"),
        ("v6e", Format(FP8, 576, 7168, 128), 2048, "bfloat16"),
        slow("v6e", Format("int4", 151936, 1408, 32, zeros=True), 2048, "float32"),
        slow("v5e", Format("int8", 8192, 28672, 32, scales="bfloat16"), 2048, "bfloat16"),
    ],
    ids=str,
)
def test_real_shapes_lower_to_one_kernel_that_fits(chip, form, rows, dtype):
    x = jax.ShapeDtypeStruct((rows, form.inputs), dtype)
    text = lowered(lambda *operands: project(*operands), x, form.shapes(), chip=chip)
    ((module, _),) = tpu_kernels(text)
    assert_fits(chip, module)
    assert ("contract_precision<fp32>" in module) == (dtype == "float32")
    assert "dot_general" not in text


def test_a_program_that_xla_partitions_has_no_kernel():
    auto = (jax.sharding.AxisType.Auto,)
    mesh = jax.sharding.AbstractMesh((2,), ("model",), auto, abstract_device=TPUS["v6e"])
    shapes = jax.ShapeDtypeStruct((6, 256), "bfloat16"), Format().shapes()
    each = jax.shard_map(project, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    assert "@tpu_custom_call" in lowered(each, *shapes, mesh=mesh)
    split = jax.NamedSharding(mesh, jax.P("model"))
    assert "@tpu_custom_call" not in lowered(project, *shapes, mesh=mesh, out_shardings=split)


@pytest.mark.parametrize("is_right", [slow(True), False])
def test_it_serves_only_if_it_passes_its_self_test(
    is_right, monkeypatch, tmp_path, caplog, request
):
    calls, real = [], matmul_tpu.multiply

    def multiply(x, weight, dtype, tiling=None):
        calls.append("trial" if tiling else "use")
        read = weight if is_right else replace(weight, zeros=weight.zeros + 1)
        return real(x, read, dtype, tiling, interpret=True)

    monkeypatch.setenv("EAGLEJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(native, "available", lambda: False)  # or a verdict's key would build it
    monkeypatch.setattr(matmul_tpu, "multiply", multiply)
    monkeypatch.setattr(quantised_kernel, "KERNELS", {"cpu": matmul_tpu.__name__})
    request.addfinalizer(selftest._test_kernel.cache_clear)

    (weight, matrix), x = Format(zeros=True).random(), inputs(3, 256)
    parts, layout = jax.tree.flatten(weight)
    on_cpu = partial(quantised_kernel._multiply, "cpu", layout=layout, dtype="float32")
    assert_product(jax.jit(on_cpu)(x, *parts), x, matrix)
    assert calls == (["trial", "use"] if is_right else ["trial"])
    assert ("differs from the reference" in caplog.text) != is_right


@pytest.mark.exhaustive
def test_quantised_experts_pass_their_self_test_with_weights_rounded_to_bfloat16():
    x = jax.ShapeDtypeStruct((2048, 256), jnp.bfloat16)
    shapes = Format(outputs=128, group=32, zeros=True).shapes()
    stack = jax.tree.map(lambda part: part.update(shape=(8, *part.shape)), shapes)
    case = experts_kernel.Case.of(moe_tpu.Tiling.of(x, stack, 256), x, stack, x.dtype)
    multiply = partial(moe_tpu.multiply, dtype=x.dtype, tiling=case.tiling, interpret=True)
    assert selftest.compare(multiply, case.reference, case.arguments(), jax.devices()[0]) is None
