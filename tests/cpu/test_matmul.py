from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from eaglejax.cpu import native
from eaglejax.ops.matmul import project
from eaglejax.ops.matmul.dense import fused_matmul, xla_matmul


def normal(*shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape).astype(dtype))


def assert_is_product(y, x, w):
    expected = np.asarray(x, np.float64) @ np.asarray(w, np.float64).mT
    assert y.shape == expected.shape
    np.testing.assert_allclose(y, expected, atol=2e-4)


def lowered_text(function, *arguments, platform="cpu"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("product", [project, jax.jit(fused_matmul)], ids=["project", "fused"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    ("batch", "depth"),
    [((), 48), ((1,), 576), ((5,), 33), ((2, 4), 7), ((13,), 64), ((100,), 1536), ((0,), 48)],
)
def test_matches_numpy(product, dtype, batch, depth):
    x = normal(*batch, depth)
    weights = [normal(columns, depth, dtype=dtype) for columns in (84, 1, 259)]
    for y, w in zip(product(x, *weights), weights, strict=True):
        assert_is_product(y, x, w)


def test_bfloat16_inputs_are_summed_in_float32():
    x, w = normal(3, 576, dtype=jnp.bfloat16), normal(20, 576, dtype=jnp.bfloat16)
    assert project(x, w)[0].dtype == jnp.bfloat16
    assert_is_product(project(x, w, out_dtype=jnp.float32)[0], x, w)


@pytest.mark.parametrize(
    ("x_dtype", "w_dtypes"),
    [
        (jnp.bfloat16, [jnp.float32]),
        (jnp.float32, [jnp.float16]),
        (jnp.float32, [jnp.bfloat16, jnp.float32]),
    ],
)
def test_other_weights_are_cast_to_the_dtype_of_x(x_dtype, w_dtypes):
    x, weights = normal(3, 48, dtype=x_dtype), [normal(9, 48, dtype=dtype) for dtype in w_dtypes]
    for y, w in zip(project(x, *weights, out_dtype=jnp.float32), weights, strict=True):
        assert_is_product(y, x, w.astype(x_dtype))


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match="cannot project"):
        project(normal(2, 48), normal(8, 47))


@pytest.mark.parametrize("live", [[], [0, 1, 2], [1, 5]])
def test_rows_of_zeros(live):
    x, w = normal(8, 48) * np.isin(range(8), live)[:, None], normal(84, 48, dtype=jnp.bfloat16)
    assert_is_product(project(x, w)[0], x, w)


@pytest.mark.usefixtures("kernels")
def test_a_row_does_not_depend_on_the_others():
    x, w = normal(70, 1000), normal(90, 1000, dtype=jnp.bfloat16)
    (whole,) = project(x, w)
    for count in (1, 2, 3, 4, 5, 6, 7, 17):
        np.testing.assert_array_equal(project(x[-count:], w)[0], whole[-count:])


@pytest.mark.parametrize("in_axes", [(0, None), (1, None), (None, 0), (0, 0)])
def test_vmap(in_axes):
    x = normal(3, 48) if in_axes[0] is None else normal(3, 3, 48)
    w = normal(20, 48) if in_axes[1] is None else normal(3, 20, 48)
    (y,) = jax.vmap(project, in_axes)(x, w)
    assert_is_product(y, x.swapaxes(0, 1) if in_axes[0] == 1 else x, w)


def test_loops():
    x, layers = normal(2, 48), normal(3, 48, 48) / 7
    expected = np.linalg.multi_dot([np.asarray(x), *(np.asarray(w).T for w in layers)])
    scanned, _ = lax.scan(lambda x, w: (project(x, w)[0], None), x, layers)
    looped = jax.jit(lambda n: lax.fori_loop(0, n, lambda i, x: project(x, layers[i])[0], x))(3)
    np.testing.assert_allclose(scanned, expected, atol=1e-4)
    np.testing.assert_allclose(looped, expected, atol=1e-4)


@pytest.mark.parametrize("argnums", [0, 1, (0, 1)])
def test_gradients_are_the_stock_products(argnums):
    def gradient(product):
        return jax.grad(lambda x, w: jnp.sin(product(x, w)[0]).sum(), argnums)

    x, w = normal(4, 48), normal(20, 48, dtype=jnp.bfloat16)
    ours, stock = gradient(project)(x, w), gradient(xla_matmul)(x, w)
    jax.tree.map(np.testing.assert_array_equal, ours, stock)


@pytest.mark.usefixtures("kernels")
def test_the_platform_chooses_the_form():
    x, w = normal(4, 48), normal(20, 48, dtype=jnp.bfloat16)
    assert lowered_text(project, x, w, w).count(native.PROJECT) == 1
    for platform in ("tpu", "cuda"):
        text = lowered_text(project, x, w, platform=platform)
        assert native.PROJECT not in text
        assert "HIGHEST" in text


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_gets_the_stock_product(axis_type):
    sharding = NamedSharding(AbstractMesh((2,), ("model",), (axis_type,)), PartitionSpec("model"))
    w = jax.ShapeDtypeStruct((20, 48), jnp.bfloat16, sharding=sharding)
    assert native.PROJECT not in lowered_text(project, normal(4, 48), w)


def test_concurrent_callers():
    x, w = normal(6, 576), normal(1536, 576, dtype=jnp.bfloat16)
    (expected,) = project(x, w)
    with ThreadPoolExecutor(4) as callers:
        for y in callers.map(lambda _: np.asarray(project(x, w)[0]), range(200)):
            np.testing.assert_array_equal(y, expected)
