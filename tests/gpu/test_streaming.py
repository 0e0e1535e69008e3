"""The streaming matmul and the fused norm through the real compiler, with no GPU."""

from functools import partial

import jax
import pytest

from eaglejax.ops import add_norm, dispatch
from eaglejax.ops.matmul import streaming
from eaglejax.ops.matmul.streaming_weight import Format

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < dispatch.HOPPER_JAX, reason="the kernels need a newer JAX"
)

FORMATS = [
    Format("12bit", 4096),
    Format("fp8", 4096),
    Format("fp8", 4096, 128),
    Format("int8", 4096),
    Format("int8", 4096, 32),
    Format("int4", 4096, 128, has_zeros=True),
    Format("int4", 4096, 32, has_zeros=True),
]


@pytest.fixture
def registers(kernel_registers):
    def of(function, case):
        return kernel_registers(partial(function, dtype=case.out_dtype, tiling=case.tiling), case)

    return of


@pytest.mark.parametrize("tokens", [1, 32, 64])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_three_narrow_programs_fit_in_a_multiprocessors_registers(registers, format, tokens):
    assert 3 * 128 * registers(streaming.by_kernel, streaming.Case.of(format, tokens)) <= 2**16


@pytest.mark.parametrize("tokens", [96, 128, 256])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_the_wide_kernel_starts_with_the_registers_that_it_shares_out(registers, format, tokens):
    """With fewer, its workers would wait for ever for those that the fetcher gives up."""
    from eaglejax.pallas.streaming import wide

    shared_out = wide.FETCHING_REGISTERS + wide.WORKERS * wide.WORKING_REGISTERS
    used = registers(streaming.by_kernel, streaming.Case.of(format, tokens))
    assert used * (wide.WORKERS + 1) == shared_out


@pytest.mark.parametrize(
    ("hidden", "dtype"), [(896, "float32"), (4096, "bfloat16"), (add_norm.WIDEST, "float32")]
)
def test_the_fused_norm_does_not_spill(registers, hidden, dtype):
    shape = add_norm.Shape(hidden, add_norm.Norm(1e-6, 0.0, "bfloat16"))
    assert registers(add_norm._joined, add_norm.Case(shape, dtype)) < 256
