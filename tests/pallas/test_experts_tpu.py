"""The experts' grouped matmul for a TPU: interpreted, and lowered."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from eaglejax.cpu import native
from eaglejax.ops import dispatch, selftest
from eaglejax.ops.moe import kernel, run_experts
from eaglejax.pallas import moe_tpu
from tests.pallas.lowered import TPUS, assert_fits, tpu_kernels
from tests.pallas.test_experts import normal

slow = partial(pytest.param, marks=pytest.mark.exhaustive)
KERNEL = partial(moe_tpu.multiply, interpret=True)


@pytest.mark.parametrize(
    ("counts", "shape", "tile_rows", "dtypes"),
    [
        ([0, 130, 0, 3, 130], (128, 1792), 16, ("bfloat16", "bfloat16", "bfloat16")),
        slow([0, 0, 9], (128, 128), 8, ("float32", "float32", "float32")),
        slow([1, 0, 1, 0], (1024, 512), 1, ("float32", "bfloat16", "float32")),
        slow([5, 300, 0], (1792, 128), 256, ("bfloat16", "bfloat16", "bfloat16")),
    ],
    ids=str,
)
def test_the_product_agrees_with_numpy(counts, shape, tile_rows, dtypes):
    """The last count is of rows that are no expert's. Memory that is never written holds NaN."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    x = normal(len(owners), shape[1], dtype=dtypes[0])
    stack = normal(len(counts) - 1, *shape, dtype=dtypes[1])
    matrices = np.float64([*stack, 0 * stack[0]])
    stack[np.equal(counts[:-1], 0)] = np.nan
    tiling, simulated = moe_tpu.Tiling.of(x, stack, tile_rows), pltpu.InterpretParams()
    y = jax.jit(partial(KERNEL, dtype=dtypes[2], tiling=tiling, interpret=simulated))(
        x, owners, stack
    )
    expected = [matrices[owner] @ row for owner, row in zip(owners, np.float64(x), strict=True)]
    assert y.dtype == dtypes[2]
    np.testing.assert_allclose(np.float64(y), expected, float(jnp.finfo(y.dtype).eps), atol=2e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("owners", "reads"), [([1, 1, 4, 6], 2), ([2] * 129 + [5], 3), ([6, 6], 1)]
)
def test_the_grid_has_a_step_for_each_expert_of_each_block_and_is_never_empty(owners, reads):
    steps = []

    def record(token, point, _):
        steps.append(point)
        return token

    x, stack = normal(len(owners), 128), normal(6, 128, 128)
    simulated = pltpu.InterpretParams(grid_point_recorder=record)
    tiling = moe_tpu.Tiling.of(x, stack, 1)
    KERNEL(x, np.int32(owners), stack, "float32", tiling, interpret=simulated).block_until_ready()
    assert len(steps) == reads


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_right", [True, False])
def test_it_serves_a_mixture_in_shard_map_if_it_passes_its_trial(
    is_right, monkeypatch, tmp_path, caplog, request
):
    calls = []

    def multiply(x, owners, stack, dtype, tiling):
        calls.append("use" if len(stack) == 3 else "trial")
        return KERNEL(x, owners, stack if is_right else stack[::-1], dtype, tiling)

    monkeypatch.setenv("EAGLEJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(native, "available", lambda: False)  # or a verdict's key would build it
    monkeypatch.setattr(moe_tpu, "multiply", multiply)
    monkeypatch.setitem(kernel.KERNELS, "cpu", moe_tpu.__name__)
    on_cpu = partial(kernel._run, "cpu")
    dispatch.lower_on_one_device(kernel._primitive, "cpu", on_cpu, kernel._in_loop)
    for forget in (jax.clear_caches, selftest._test_kernel.cache_clear):
        forget()
        request.addfinalizer(forget)

    x, choices = normal(4, 128), np.int32([[0, 1], [2, 1], [3, 0], [1, 3]])
    stacks = normal(3, 512, 128) / 4, normal(3, 128, 256) / 4
    run = partial(run_experts, activation="silu", among=3)
    mesh = jax.make_mesh((1,), ("model",))
    each = jax.shard_map(run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    gate_up, down = (np.float64([*stack, 0 * stack[0]])[choices] for stack in stacks)
    gate, up = np.split(np.einsum("th,tcih->tci", x, gate_up), 2, -1)
    expected = np.einsum("tci,tchi->tch", gate / (1 + np.exp(-gate)) * up, down)
    np.testing.assert_allclose(jax.jit(each)(x, choices, stacks), expected, atol=1e-5)
    assert calls == (["trial", "trial", "use", "use"] if is_right else ["trial"])
    assert ("differs from the reference" in caplog.text) != is_right


def mixture(x, choices, stacks):
    return run_experts(x, choices, stacks, "silu", 11)


def lowered(function=mixture, tokens=6, hidden=2048, inner=768, dtypes=("bfloat16",) * 2, **jit):
    shaped = partial(jax.ShapeDtypeStruct, dtype=dtypes[1])
    stacks = shaped((11, 2 * inner, hidden)), shaped((11, hidden, inner))
    arguments = shaped((tokens, hidden), dtype=dtypes[0]), shaped((tokens, 8), dtype="int32")
    traced = jax.jit(function, **jit).trace(*arguments, stacks)
    return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "dtypes"),
    [
        (1, 2048, 768, ("float32", "bfloat16")),
        (2048, 3072, 1536, ("bfloat16", "bfloat16")),
        slow(2048, 4096, 1408, ("bfloat16", "float32")),
        slow(2048, 7168, 2048, ("float32", "float32")),
    ],
    ids=str,
)
def test_a_tpu_gets_two_kernels_that_fit_and_read_the_stacks_as_stored(
    tokens, hidden, inner, dtypes
):
    with jax.default_matmul_precision("highest" if dtypes[0] == "bfloat16" else "default"):
        text = lowered(mixture, tokens, hidden, inner, dtypes)
    kernels = [module for module, _ in tpu_kernels(text)]
    assert len(kernels) == 2
    for module in kernels:
        assert_fits("v5e", module)
        assert ("contract_precision<fp32>" in module) == (dtypes[0] == "float32")
    assert "dot_general" not in text
    given_a_stack = [line for line in text.splitlines() if f"<11x{hidden}x{inner}x" in line]
    assert given_a_stack
    assert all("func.func" in line or "call @" in line for line in given_a_stack)


def test_on_a_mesh_the_kernels_serve_only_inside_shard_map():
    auto = (jax.sharding.AxisType.Auto,)
    mesh = jax.sharding.AbstractMesh((2,), ("model",), auto, abstract_device=TPUS["v6e"])
    each = jax.shard_map(mixture, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    assert lowered(each).count("@tpu_custom_call") == 2
    assert "@tpu_custom_call" not in lowered(out_shardings=jax.NamedSharding(mesh, jax.P("model")))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [({"inner": 704}, "not a multiple of 128"), ({"dtypes": ("float16",) * 2}, "not float16")],
)
def test_what_it_cannot_take_runs_in_the_loop(shapes, cause, caplog):
    assert "@tpu_custom_call" not in lowered(**shapes)
    assert cause in caplog.text
