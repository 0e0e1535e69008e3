"""FP8 pools: what is written to one, and the back ends that read it. Mosaic GPU is tested apart."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.ops.attention import paged_attention
from eaglejax.ops.attention.layout import write_rows
from eaglejax.ops.attention.norm_rope import isolate_overflow
from eaglejax.pallas.fp8 import widen_by_bits
from tests.pallas.cases import IDLE, Case, assert_close, decode, prompt, tree
from tests.pallas.lowered import H100, TPUS, assert_fits, lower_attention, tpu_kernels

FP8 = "float8_e4m3fn"
MIXED = Case((prompt(21), decode(137), IDLE, tree(13, 30)), pool_dtype=FP8)
BACKENDS = "auto", "xla", "tpu", "gpu"


@pytest.mark.parametrize("dtype", [FP8, "uint8"])
def test_values_are_rounded_to_nearest_and_clipped_and_nan_is_kept(dtype):
    # Between 16 and 32 the steps are 2, and the smallest step is 2 ** -9.
    given = [17.1, -16.9, 0.0015, 0.0009, 448, 465, -1e30, np.nan]
    wanted = [18, -16, 2**-9, 0, 448, 448, -448, np.nan]
    rows, zero = jnp.float32([[given]]), jnp.zeros(1, jnp.int32)
    pool = write_rows(jnp.zeros((1, 1, 1, 16), dtype), zero, zero, rows, -rows)
    stored = np.asarray(pool[0, 0, 0]).view(jnp.dtype(FP8))
    np.testing.assert_array_equal(np.float32(stored), np.r_[wanted, -np.array(wanted)])


def test_every_code_is_widened_exactly_by_its_bits():
    codes = np.arange(256, dtype=np.uint8).view(jnp.dtype(FP8))
    wanted, found = codes.astype(np.float32), np.asarray(widen_by_bits(jnp.asarray(codes)))
    np.testing.assert_array_equal(np.where(abs(found) == 480, np.nan, found), wanted)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_matches_the_oracle_in_the_queries_precision(backend, dtype):
    (q, pool, seen), expected = replace(MIXED, dtype=dtype).build()
    out = paged_attention(q, pool, seen, scale=MIXED.scale, backend=backend)
    assert (out.dtype, pool.dtype) == (dtype, FP8)
    assert_close(out, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_overflow_spoils_just_the_queries_that_see_it(backend):
    (q, pool, seen), expected = MIXED.build()
    slot, ones = 17, jnp.ones((1, MIXED.kv_heads, MIXED.head_size))
    entry, offset = divmod(slot, MIXED.page_size)
    place = seen.page_table[0, entry][None], jnp.int32([offset])
    pool = write_rows(pool, *place, *isolate_overflow(ones, ones.at[..., 3].set(jnp.inf)))
    out = np.asarray(paged_attention(q, pool, seen, scale=MIXED.scale, backend=backend))
    spoilt = np.isin(np.arange(len(q)), range(slot, seen.query_starts[1]))
    assert np.isnan(out[spoilt]).all()
    assert_close(out[~spoilt], expected[~spoilt])


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_triton_kernel_lowers(dtype):
    assert "triton" in lower_attention(H100, "gpu", dtype=dtype, pool_dtype=FP8)


@pytest.mark.parametrize(
    ("chip", "shapes"),
    [
        ("v5e", {}),
        ("v5e", {"kv_heads": 1, "head_size": 640, "value_size": 512}),
        ("7x", {"tokens": 2048, "kv_heads": 32, "page_size": 256}),  # the largest page
        ("v6e", {"tokens": 1, "heads": 9, "kv_heads": 3, "head_size": 64, "dtype": "float32"}),
    ],
    ids=str,
)
def test_the_tpu_kernel_lowers_and_its_buffers_hold_fp8(chip, shapes):
    ((module, _),) = tpu_kernels(lower_attention(TPUS[chip], pool_dtype=FP8, **shapes))
    assert "f8E4M3FN, #tpu.memory_space<vmem>" in module
    assert_fits(chip, module.replace("xf8E4M3FN,", "xf8,"))
