"""The experts' GPU kernel and its trial. Without a GPU it is interpreted, on the CPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.cpu import native
from eaglejax.ops import dispatch, moe, selftest
from eaglejax.ops.moe import hopper, kernel
from eaglejax.pallas import moe_triton
from tests.pallas.cases import ON_GPU
from tests.pallas.expert_cases import mlps
from tests.pallas.lowered import H100
from tests.pallas.packed_cases import FP8, Format

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

KERNEL = partial(moe_triton.multiply, interpret=not ON_GPU)
slow = partial(pytest.param, marks=() if ON_GPU else pytest.mark.exhaustive)


def normal(*shape, dtype="float32"):
    return (np.random.default_rng(shape).normal(size=shape) * shape[-1] ** -0.25).astype(dtype)


@pytest.mark.parametrize(
    ("counts", "shape", "tile_rows", "dtypes"),
    [
        ([0, 17, 0, 16, 1, 3], (48, 384), 16, ("bfloat16", "bfloat16", "bfloat16")),
        slow([1, 1, 0], (128, 16), 1, ("float32", "bfloat16", "float32")),
        slow([0, 0, 9], (64, 64), 8, ("float32", "float32", "float32")),
        slow([70, 0, 31, 2], (256, 704), 48, ("float16", "float16", "float32")),
        slow([5, 300, 0], (384, 256), 256, ("bfloat16", "bfloat16", "bfloat16")),
    ],
    ids=str,
)
def test_the_kernel_agrees_with_numpy(counts, shape, tile_rows, dtypes, monkeypatch):
    """The last count is of rows that are no expert's."""
    tiles_of = moe_triton.Tiles.of  # in order, a tile would mend what the one before overwrote
    monkeypatch.setattr(moe_triton.Tiles, "of", lambda *a: jax.tree.map(jnp.flip, tiles_of(*a)))
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    x = normal(len(owners), shape[1], dtype=dtypes[0])
    stack = normal(len(counts) - 1, *shape, dtype=dtypes[1])
    matrices = np.float64([*stack, 0 * stack[0]])
    stack[np.equal(counts[:-1], 0)] = np.nan  # never read
    tiling = moe_triton.Tiling.of(x, stack, tile_rows)
    y = jax.jit(partial(KERNEL, dtype=dtypes[2], tiling=tiling))(x, owners, stack)
    expected = [matrices[owner] @ row for owner, row in zip(owners, np.float64(x), strict=True)]
    assert y.dtype == dtypes[2]
    np.testing.assert_allclose(np.float64(y), expected, float(jnp.finfo(y.dtype).eps), atol=2e-5)


@pytest.mark.skipif(not ON_GPU, reason="the stack takes 4 GiB")
def test_an_expert_past_32_bit_offsets_agrees_with_numpy():
    matrix, x = normal(2048, 2048, dtype="bfloat16"), normal(2, 2048, dtype="bfloat16")
    stack = jax.jit(lambda last: jnp.pad(last[None], ((519, 0), (0, 0), (0, 0))))(matrix)
    y = KERNEL(x, np.int32([519, 519]), stack, "float32", moe_triton.Tiling.of(x, stack, 2))
    np.testing.assert_allclose(y, np.float64(x) @ np.float64(matrix).T, atol=1e-4)


X, CHOICES = normal(5, 32), np.int32([[0, 1], [3, 1], [2, 0], [1, 3], [0, 4]])
STACKS = normal(4, 32, 32), normal(4, 32, 16)


def run(x=X, stacks=STACKS):
    return moe.run_experts(x, CHOICES, stacks, "silu", 4)


def expected(x=X):
    return mlps(x, CHOICES, STACKS)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Makes `multiply` this device's kernel, as in a new process. The result lists its calls."""
    monkeypatch.setenv("EAGLEJAX_CACHE_DIR", str(tmp_path))

    if not ON_GPU:
        monkeypatch.setattr(native, "available", lambda: False)  # or a verdict's key would build it
        on_cpu = partial(kernel._run, "cpu")
        dispatch.lower_on_one_device(kernel._primitive, "cpu", on_cpu, kernel._in_loop)

    def install(multiply):
        if not ON_GPU:
            monkeypatch.setitem(kernel.KERNELS, "cpu", moe_triton.__name__)
        calls = []

        def counted(x, owners, stack, dtype, tiling):
            calls.append("use" if len(x) == CHOICES.size + len(X) else "trial")
            return multiply(x, owners, stack, dtype, tiling)

        monkeypatch.setattr(moe_triton, "multiply", counted)
        dispatch.warn_once.cache_clear()
        jax.clear_caches()
        return calls

    yield install
    selftest._test_kernel.cache_clear()
    jax.clear_caches()


def test_the_kernel_passes_its_trial_and_agrees_with_numpy_in_a_mixture(install, caplog):
    calls = install(KERNEL)
    np.testing.assert_allclose(run(), expected(), atol=1e-5)
    assert (calls, caplog.messages) == (["trial", "trial", "use", "use"], [])


@pytest.mark.parametrize(
    "form",
    [
        Format("int4", group=16, zeros=True, order=True),
        slow(Format(FP8, group=None)),
        slow(Format("int8", group=8, scales="bfloat16")),
    ],
    ids=str,
)
def test_quantised_experts_pass_the_trial_and_agree_with_numpy(form, install, caplog):
    def stack(outputs, inputs):
        each = map(form._replace(outputs=outputs, inputs=inputs).random, range(4))
        return jax.tree.map(lambda *parts: np.stack(parts), *each)

    calls, (stacks, matrices) = install(KERNEL), zip(stack(96, 32), stack(32, 48), strict=True)
    np.testing.assert_allclose(run(X, stacks), mlps(X, CHOICES, matrices), 1e-4, 1e-5)
    assert (calls, caplog.messages) == (["trial", "trial", "use", "use"], [])


@pytest.mark.exhaustive
def test_in_float16_a_result_may_pass_its_range(install):
    calls, gain = install(KERNEL), 2.0**14
    y = run(np.float16(4 * X), (np.float16(STACKS[0]), np.float16(STACKS[1] * gain)))
    assert "use" in calls
    assert np.abs(y).max() > np.finfo(np.float16).max
    np.testing.assert_allclose(y / gain, expected(4 * X), atol=0.05)


def test_a_wrong_kernel_gives_way_to_the_loop(install, caplog):
    calls = install(lambda x, owners, stack, *rest: KERNEL(x, owners, stack[::-1], *rest))
    np.testing.assert_allclose(run(), expected(), atol=1e-5)
    assert calls == ["trial"]
    assert "the experts' kernel differs from the reference" in caplog.text


@pytest.mark.exhaustive
def test_it_serves_eagerly_and_under_grad_vmap_and_shard_map(install):
    gradient = jax.grad(lambda x: (run(x) ** 2).sum())
    before, calls = gradient(X), install(KERNEL)
    np.testing.assert_allclose(gradient(X), before, atol=1e-4)
    assert "use" in calls
    with jax.disable_jit():
        np.testing.assert_allclose(run(), expected(), atol=1e-5)
    np.testing.assert_allclose(jax.vmap(run)(np.stack([X, X]))[1], expected(), atol=1e-5)
    mesh = jax.make_mesh((1,), ("model",))
    each = jax.shard_map(run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    np.testing.assert_allclose(jax.jit(each)(X, STACKS), expected(), atol=1e-5)


def kernels_when_lowered(inner=768, devices=1, platforms=("cuda",)):
    auto = (jax.sharding.AxisType.Auto,)
    mesh = jax.sharding.AbstractMesh((devices,), ("model",), auto, abstract_device=H100)
    placed = jax.NamedSharding(mesh, jax.P()) if devices > 1 else None
    shaped = partial(jax.ShapeDtypeStruct, dtype="bfloat16", sharding=placed)
    stacks = shaped((4, 2 * inner, 2048)), shaped((4, 2048, inner))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(run).trace(shaped((5, 2048)), stacks)
        return traced.lower(lowering_platforms=platforms).as_text().count("xla.gpu.triton")


def test_a_gpu_gets_the_kernel_unless_a_size_or_a_mesh_forbids(caplog, monkeypatch):
    monkeypatch.setattr(hopper, "unsupported_reason", lambda *_: "this is a test of Triton")
    assert kernels_when_lowered() == kernels_when_lowered(platforms=("tpu", "cuda")) == 2
    assert kernels_when_lowered(devices=2) == 0
    assert not caplog.text
    assert kernels_when_lowered(inner=24) == 0
    assert "not a multiple of 16" in caplog.text
