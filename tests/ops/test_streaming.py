"""Packing for the streaming matmul, and its XLA fallback, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from eaglejax.models.layers import MLP, RMSNorm, project_all, summed
from eaglejax.models.packing import pack_matrices
from eaglejax.models.residual import Residual
from eaglejax.ops.matmul import project, streaming
from eaglejax.ops.matmul.streaming_tiling import Tiling
from eaglejax.ops.matmul.streaming_weight import Format, StreamingWeight, pack
from tests.pallas.packed_cases import inputs
from tests.pallas.streaming_cases import FORMATS, assert_product, random_matrix
from tests.tiny import tiny_layer


@jax.jit
def through_12_bits(weight):
    return pack([weight]).read(slice(len(weight)))


def packed_mlp(keeps_stored=False):
    mlp = jax.tree.map(lambda w: w.astype(jnp.bfloat16), MLP(tiny_layer(), nnx.Rngs(0)))
    packed = jax.tree.map(lambda w: w, mlp)
    pack_matrices(packed, lambda *_: True, lambda _: keeps_stored, lambda _: None)
    return mlp, packed


@pytest.mark.parametrize("largest", [2.0**-100, 3e-5, 0.02, 1, 448, 2.0**100])
def test_twelve_bits_keep_15_binades_and_move_the_rest_by_2_to_the_minus_22(largest):
    """Each row has one outlier, and between them the rows hold every smaller bfloat16."""
    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    outlier = np.float64(np.array(largest, jnp.bfloat16))
    with np.errstate(invalid="ignore"):
        smaller = every[np.abs(np.float64(every)) <= outlier]
    weight = np.resize(smaller, (256, 256))
    weight = np.concatenate([weight, np.full((256, 1), -outlier, jnp.bfloat16)], axis=1)

    given, found = np.float64(weight), np.float64(through_12_bits(weight))
    assert np.abs(found - given).max() <= outlier * 2.0**-22
    is_kept = (np.abs(given) >= outlier * 2.0**-14) | (given == 0)
    assert 14 * 256 <= len(np.unique(given[is_kept])) < len(np.unique(given))
    np.testing.assert_array_equal(found[is_kept], given[is_kept])


def test_rows_of_zeros_stay_zero_and_an_outlier_spoils_no_other_row():
    weight = np.array(random_matrix("12bit", 4, 300)[0])
    weight[1], weight[2, 7] = 0, 1e9
    found = np.asarray(through_12_bits(weight))
    np.testing.assert_array_equal(found[1], weight[1])
    assert np.abs(np.float64(found[[0, 3]]) - np.float64(weight[[0, 3]])).max() < 2.0**-24


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_weight_that_is_not_finite_is_not_hidden(value):
    weight = random_matrix("12bit", 3, 256)[0].at[1, 5].set(value)
    held = StreamingWeight(pack([weight]), None, None, 0, "")
    (y,) = project(inputs(2, 256, dtype=jnp.bfloat16), held)
    np.testing.assert_array_equal(np.isfinite(np.float32(y)), [[True, False, True]] * 2)


@pytest.mark.parametrize("name", FORMATS)
def test_matrices_packed_as_one_multiply_together_or_apart(name):
    """Their outputs and inputs both need padding."""
    weights, matrices = zip(*(random_matrix(name, n, 384, n) for n in (130, 64, 7)), strict=True)
    x = inputs(2, 3, 384, dtype=jnp.bfloat16)

    @jax.jit
    def products(weights):
        packed = pack(weights)
        q, k, v = (StreamingWeight(packed, None, None, index, "") for index in range(3))
        return project(x, q, k, v, k, v, q, out_dtype=jnp.float32), v[jnp.array([6, 0])]

    ys, rows = products(weights)
    for y, index in zip(ys, (0, 1, 2, 1, 2, 0), strict=True):
        assert_product(y, x, matrices[index], name)
    np.testing.assert_allclose(rows.astype(jnp.float32), matrices[2][[6, 0]], rtol=2**-8, atol=1e-7)


def test_sorted_columns_keep_their_order():
    weight, matrix = random_matrix("int4 g32", 64, 256, order=True)
    held, x = StreamingWeight(pack([weight]), None, weight.order, 0, ""), inputs(3, 256)
    assert_product(project(x, held)[0], x, matrix, "int4 g32")
    assert_product(streaming.streaming_splits(jnp.float32, x, held).total(), x, matrix, "int4 g32")


@pytest.mark.parametrize(("name", "bits"), [("12bit", 12), ("fp8 row", 8), ("int4 g128 zeros", 4)])
def test_packing_takes_the_bits_that_it_names(name, bits):
    packed = jax.eval_shape(pack, [random_matrix(name, 128, 1024)[0]])
    held = sum(part.size * part.dtype.itemsize * 8 for part in jax.tree.leaves(packed))
    assert bits < held / (128 * 1024) <= bits + 0.25


@pytest.mark.parametrize(("tokens", "kernels"), [(128, 1), (129, 0)])
def test_gate_and_up_are_one_matmul_and_a_large_step_reads_the_stored_copy(tokens, kernels):
    _, mlp = packed_mlp(keeps_stored=True)
    x = jnp.zeros((tokens, 32), jnp.bfloat16)
    traced = jax.make_jaxpr(lambda mlp: project_all(x, mlp.gate_proj, mlp.up_proj))(mlp)
    assert str(traced).count("streaming_matmul[") == kernels


def test_a_branch_is_summed_and_normed_as_its_array_would_be():
    (plain, packed), norm = packed_mlp(), RMSNorm(32, 1e-6, offset=1.0)
    norm.weight.set_value(jnp.asarray(inputs(32)) / 4)
    stream, x = inputs(2, 3, 32), inputs(2, 3, 32, dtype=jnp.bfloat16)[::-1]
    branch = packed(x, jnp.float32)
    assert isinstance(branch, streaming.Splits)

    total = stream + np.float64(summed(plain(x, jnp.float32)))
    normed = total / np.sqrt((total**2).mean(-1, keepdims=True) + 1e-6) * (1 + inputs(32) / 4)
    found = Residual(stream, branch).with_norm(norm, "float32")
    np.testing.assert_allclose(found, [total, normed], atol=1e-2)


def test_the_order_of_the_sums_does_not_depend_on_the_tokens():
    """So a token's result has the same bits in a plain step as in any tree."""
    for outputs, width in (6144, 4096), (4096, 12288), (2048, 2048):
        format, tiles = Format("12bit", width), range(outputs // 64)
        assert len({Tiling.choose(tokens, format, tiles).splits for tokens in range(1, 257)}) == 1
