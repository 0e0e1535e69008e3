import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.cpu import native
from eaglejax.cpu.matmul import packed, supports_quantised
from eaglejax.cpu.prepack import prepack
from eaglejax.ops.matmul import project
from eaglejax.quantised import QuantisedWeight

pytestmark = pytest.mark.usefixtures("kernels")

FP8 = jnp.float8_e4m3fn


def random_weight(kind, outputs, inputs, group, zeros=False, order=False, rounds=True):
    """A packed weight, and its values in float64."""
    rng, shape = np.random.default_rng([outputs, inputs]), (outputs, inputs // group)
    reach = 8 if kind == "int4" else 128
    values = rng.integers(-reach, reach, (outputs, inputs))
    codes = values.astype(np.int8)
    if kind == "int4":
        codes = (values[:, ::2] % 16 + values[:, 1::2] % 16 * 16).astype(np.uint8)
    if kind == "fp8":
        codes = np.where(codes & 127 == 127, 0, codes).astype(np.int8).view(FP8)  # all but NaN
        values = codes.astype(np.float64)
    scales = rng.normal(size=shape).astype(np.float32 if zeros else jnp.bfloat16)
    offsets = rng.integers(-reach, reach, shape, np.int8) if zeros else None
    wide = values - (offsets.repeat(group, 1) if zeros else 0)
    wide = wide * scales.astype(np.float64).repeat(group, 1)
    columns = rng.permutation(inputs).astype(np.int32) if order else None
    weight = jax.device_put(QuantisedWeight(codes, scales, offsets, columns, rounds))
    return weight, wide[:, np.argsort(columns)] if order else wide


def rows(count, inputs):
    return np.random.default_rng(count).normal(size=(count, inputs)).astype(np.float32)


def assert_is_product(y, x, wide, is_rounded):
    typical = np.sqrt(np.float64(x) ** 2 @ wide.T**2)
    error = np.abs(y - np.float64(x) @ wide.T) / typical
    assert error.max() < (3e-4 if is_rounded else 1e-5)


@pytest.mark.parametrize(
    ("kind", "zeros", "rounds"),
    [
        *((k, z, r) for k in ("int8", "int4") for z in (False, True) for r in (False, True)),
        ("fp8", False, True),
    ],
)
@pytest.mark.parametrize(("count", "inputs", "group"), [(1, 24, 8), (7, 576, 32), (133, 768, 384)])
def test_matches_numpy(kind, zeros, rounds, count, inputs, group):
    both = [random_weight(kind, n, inputs, group, zeros, rounds=rounds) for n in (128, 1, 75)]
    x, weights = rows(count, inputs), [weight for weight, _ in both]
    assert supports_quantised(weights)
    products = packed(x, *weights)
    for y, (_, wide) in zip(products, both, strict=True):
        assert_is_product(y, x, wide, rounds and kind != "fp8")
    jax.tree.map(np.testing.assert_array_equal, project(x, *prepack(weights)), products)


@pytest.mark.parametrize(("count", "inputs"), [(1, 8), (13, 576), (140, 1000)])
def test_panels_of_bfloat16_match_numpy(count, inputs):
    x, weights = rows(count, inputs), [rows(n, inputs).astype(jnp.bfloat16) for n in (96, 75)]
    for y, weight in zip(project(x, *prepack(weights)), weights, strict=True):
        assert_is_product(y, x, np.float64(weight), False)


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_panels_give_their_rows_back(kind):
    weight, wide = random_weight(kind, 37, 120, 40, zeros=kind == "int4", order=True)
    ids = np.array([[36, 0], [17, 36]])
    np.testing.assert_allclose(
        prepack([weight] * 2)[1][ids].astype(jnp.float32), wide[ids], rtol=1e-6
    )


def test_unlike_weights_share_a_projection():
    both = [
        random_weight("int4", 40, 96, 32, order=True),
        random_weight("int8", 9, 96, 96),
        random_weight("int8", 9, 96, 12),  # too short a group for the kernel
    ]
    x, dense = rows(3, 96), jnp.ones((2, 96))
    for chosen in (both[:2], both):
        for y, (_, wide) in zip(project(x, *(w for w, _ in chosen)), chosen, strict=True):
            assert_is_product(y, x, wide, True)
    assert_is_product(project(x, dense, both[0][0])[1], x, both[0][1], True)


def test_the_largest_sums_do_not_overflow():
    codes, zeros = jnp.full((3, 1024), -128, jnp.int8), jnp.full((3, 1), 127, jnp.int8)
    (y,) = project(jnp.ones((1, 1024)), QuantisedWeight(codes, jnp.ones((3, 1)), zeros))
    np.testing.assert_allclose(y, -255 * 1024, rtol=1e-6)


def test_an_outlier_costs_only_its_neighbours_their_precision():
    (weight, wide), x = random_weight("int8", 16, 256, 32), rows(2, 256)
    weight = QuantisedWeight(weight.codes.at[:, :32].set(0), weight.scales)
    x[:, 0], wide[:, :32] = 1e6, 0
    assert_is_product(project(x, weight)[0], x, wide, True)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_just_its_row(bad):
    x = rows(3, 64)
    x[1, 37], x[2] = bad, 0
    (y,) = project(x, random_weight("int8", 20, 64, 32)[0])
    assert np.isfinite(y).sum(-1).tolist() == [20, 0, 20]
    assert not y[2].any()


def test_every_float8_is_read_exactly():
    codes = np.zeros((256, 8), np.uint8)
    codes[:, 5] = range(256)
    (y,) = project(jnp.ones(8), QuantisedWeight(jnp.asarray(codes.view(FP8)), jnp.ones((256, 1))))
    np.testing.assert_array_equal(y, codes.view(FP8)[:, 5].astype(np.float32))


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_row_does_not_depend_on_the_others(is_int8):
    x, plain = rows(140, 320), rows(90, 320).astype(jnp.bfloat16)
    (weight,) = prepack([random_weight("int8", 90, 320, 32)[0] if is_int8 else plain])
    x[-2] *= 1e4
    (whole,) = packed(x, weight)
    for count in (1, 2, 3, 5, 8, 17):
        np.testing.assert_array_equal(packed(x[-count:], weight)[0], whole[-count:])


def test_vmap_adds_rows():
    (weight, wide), x = random_weight("int8", 20, 64, 32), rows(6, 64)
    mapped = jax.jit(jax.vmap(project, (0, None)))
    assert native.PROJECT_PACKED in mapped.lower(x, weight).as_text()
    assert_is_product(mapped(x, weight)[0], x, wide, True)
