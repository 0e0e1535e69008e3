"""The kernel for packed weights, interpreted, and its trial, with the CPU standing in for a GPU."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

from eaglejax.cpu import native
from eaglejax.ops import dispatch, selftest
from eaglejax.ops.matmul import project, quantised, quantised_kernel, quantised_xla
from eaglejax.ops.matmul.quantised_kernel import kernel_matmul
from eaglejax.ops.moe import run_experts
from eaglejax.pallas import matmul_triton
from tests.pallas.cases import ON_GPU
from tests.pallas.lowered import H100, mesh_of_one
from tests.pallas.packed_cases import FP8, Format, assert_product, inputs

KERNEL = partial(matmul_triton.multiply, interpret=not ON_GPU)
slow = partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("form", "rows", "dtype", "out_dtype"),
    [
        (Format(zeros=True, order=True), 5, "bfloat16", "float32"),
        (Format(FP8, inputs=200, group=None), 1, "float32", "float32"),
        (Format("int8", group=32, zeros=True, scales="bfloat16"), 70, "float16", "float16"),
        slow(Format(inputs=72, group=24, zeros=True), 17, "float32", "float32"),
        slow(Format(inputs=16, group=2), 3, "bfloat16", "bfloat16"),
        slow(Format(inputs=330, group=None, zeros=True), 16, "bfloat16", "float32"),
        slow(Format(outputs=128, inputs=1024, group=128), 64, "bfloat16", "bfloat16"),
        slow(Format(outputs=1100, inputs=128, group=32), 1030, "bfloat16", "bfloat16"),
        slow(Format("int8", outputs=1, inputs=35, group=7), 2, "float32", "float32"),
        slow(Format("int8", inputs=768, group=256, zeros=True), 33, "bfloat16", "float32"),
        slow(Format(FP8, group=128, order=True), 130, "bfloat16", "float32"),
        slow(Format(FP8, group=128), 8, "float16", "float32"),
    ],
    ids=str,
)
def test_the_kernel_agrees_with_numpy(form, rows, dtype, out_dtype):
    (weight, matrix), x = form.random(), inputs(rows, form.inputs, dtype=dtype)
    y = jax.jit(partial(KERNEL, dtype=out_dtype))(x, weight)
    assert y.dtype == out_dtype
    assert_product(y, x, matrix)


def test_fp8_is_widened_exactly():
    codes = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn)
    codes = codes[~np.isnan(codes)]
    np.testing.assert_array_equal(jax.jit(matmul_triton._widened)(codes), np.float32(codes))


@pytest.mark.exhaustive
def test_an_overflow_stays_in_its_row():
    (weight, matrix), x = Format(inputs=72, group=24).random(), inputs(3, 72)
    x[1, 30] = np.inf
    y = KERNEL(x, weight, "float32")
    assert not np.isfinite(y[1]).any()
    assert_product(y[::2], x[::2], matrix)


@pytest.mark.parametrize(
    ("rows", "outputs", "splits"), [(1, 1024, 16), (32, 4096, 8), (32, 151936, 1), (2048, 4096, 1)]
)
def test_few_rows_are_split_to_fill_the_card(rows, outputs, splits):
    x, form = jax.ShapeDtypeStruct((rows, 4096), "bfloat16"), Format("int4", outputs, 4096, 128)
    assert matmul_triton.Tiling.of(x, form.shapes()).splits == splits


def test_one_program_lowers_for_a_tpu_and_a_gpu():
    x = jax.ShapeDtypeStruct((3, 256), "bfloat16")
    with jax.sharding.use_abstract_mesh(mesh_of_one(H100)):
        traced = jax.jit(project).trace(x, Format().shapes())
        assert "triton" in traced.lower(lowering_platforms=("tpu", "cuda")).as_text()


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Makes `multiply` the CPU's kernel, as in a new process. The result lists its calls."""
    if ON_GPU:
        pytest.skip("the real kernel is tried there")
    monkeypatch.setenv("EAGLEJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(native, "available", lambda: False)  # or a verdict's key would build it
    monkeypatch.setattr(quantised_kernel, "KERNELS", {"cpu": quantised_kernel.TRITON})
    lowering = mlir.lower_fun(partial(quantised_kernel._multiply, "cpu"), multiple_results=False)
    mlir.register_lowering(quantised_kernel._primitive, lowering, platform="cpu")

    def install(multiply):
        calls = []

        def counted(x, weight, dtype, tiling=None):
            calls.append("trial" if tiling else "use")
            return multiply(x, weight, dtype, tiling)

        monkeypatch.setattr(matmul_triton, "multiply", counted)
        dispatch.warn_once.cache_clear()
        return calls

    yield install
    selftest._test_kernel.cache_clear()


def check_product(form, dtype="float32"):
    (weight, matrix), x = form.random(), inputs(3, form.inputs, dtype=dtype)
    y = jax.jit(lambda *operands: kernel_matmul(*operands, "float32"))(x, weight)
    np.testing.assert_allclose(
        y, np.float64(x) @ matrix.T, atol=4 * float(jnp.finfo(dtype).eps) + 1e-5
    )


def misreading(**changes):
    def multiply(x, weight, dtype, tiling):
        fields = {name: change(getattr(weight, name)) for name, change in changes.items()}
        return quantised_xla.unpacked(x, replace(weight, **fields), dtype)

    return multiply


def rounding(x, weight, dtype, tiling):
    return quantised_xla.unpacked(jax.lax.reduce_precision(x, 8, 10), weight, dtype)


def refusing(*arguments):
    raise NotImplementedError("no lowering")


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        (Format(zeros=True, order=True), "bfloat16"),
        slow(Format(FP8, inputs=4096, group=128), "float32"),
        slow(Format("int8", inputs=12288, group=32, scales="bfloat16"), "float16"),
    ],
    ids=str,
)
def test_the_kernel_passes_its_trial_and_serves(install, caplog, form, dtype):
    calls = install(KERNEL)
    check_product(form, dtype)
    assert (calls, caplog.messages) == (["trial", "use"], [])


@pytest.mark.parametrize(
    ("kernel", "dtype", "cause"),
    [
        (misreading(codes=lambda codes: codes << 4 | codes >> 4), "bfloat16", "differs"),
        slow(misreading(zeros=lambda zeros: zeros + 1), "bfloat16", "differs"),
        slow(misreading(scales=lambda scales: scales.at[-1, -1].set(0)), "bfloat16", "differs"),
        slow(rounding, "float32", "differs"),
        slow(refusing, "bfloat16", "does not compile (NotImplementedError: no lowering)"),
    ],
)
def test_a_wrong_kernel_gives_way_to_xla_and_is_remembered(install, caplog, kernel, dtype, cause):
    for expected in ["trial"], []:
        calls = install(kernel)
        check_product(Format(zeros=True), dtype)
        assert calls == expected
    first, second = caplog.messages
    assert first == second
    assert cause in first


@pytest.fixture
def as_on_a_gpu(install, monkeypatch):
    """`project` takes a GPU's branch."""
    gpu_branch = partial(quantised._each, quantised._by_kernel)
    monkeypatch.setattr(quantised, "_on_cpu", gpu_branch)
    jax.clear_caches()
    calls = install(KERNEL)
    yield
    jax.clear_caches()
    assert "use" in calls


@pytest.mark.exhaustive
@pytest.mark.usefixtures("as_on_a_gpu")
def test_it_serves_eagerly_and_under_vmap_and_shard_map():
    (weight, matrix), x = Format(order=True).random(), inputs(2, 3, 256)
    with jax.disable_jit():
        assert_product(project(x, weight)[0], x, matrix)
    assert_product(jax.vmap(project, (1, None), 1)(x, weight)[0], x, matrix)
    stack = jax.tree.map(lambda part: np.stack([part, part]), weight)
    assert_product(jax.vmap(project)(x, stack)[0], x, matrix)
    mesh = jax.make_mesh((1,), ("model",))
    each = jax.shard_map(project, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    assert_product(jax.jit(each)(x, weight)[0], x, matrix)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("as_on_a_gpu")
def test_it_serves_in_the_experts_loop():
    def stack(form):
        weights, matrices = zip(*map(form.random, range(4)), strict=True)
        return jax.tree.map(lambda *parts: np.stack(parts), *weights), np.float32(matrices)

    forms = Format("int4", 128, 96, 32, zeros=True), Format("int4", 96, 64, 32, order=True)
    packed, plain = zip(*map(stack, forms), strict=True)
    x, choices = inputs(5, 96), np.int32([[0, 1], [3, 1], [2, 0], [1, 3], [0, 4]])
    results = [run_experts(x, choices, stacks, "silu", 4) for stacks in (packed, plain)]
    np.testing.assert_allclose(*results, atol=1e-5)
