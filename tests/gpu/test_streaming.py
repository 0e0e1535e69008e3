"""The streaming matmul and the fused norm through the real compiler, with no GPU."""

import re
from functools import partial

import jax
import numpy as np
import pytest

from eaglejax.compile.key import step_options
from eaglejax.measure.hlo import Program
from eaglejax.ops import add_norm, dispatch, selftest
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
def registers(card, monkeypatch, capfd):
    """Compile a self-test as a real card would. Refuse spills, and return the registers used."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    placed = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.make_single_device_sharding(card))

    def compiled(function, case):
        given = jax.tree.map(lambda x: placed(x.shape, x.dtype), (np.int32(2), *case.arguments()))
        kernel = partial(function, dtype=case.out_dtype, tiling=case.tiling)
        assert not Program(selftest._compiled(case.reference, given, {}).as_text()).kernels()
        program = selftest._compiled(kernel, given, step_options("cuda", graph_loops=False))
        assert Program(program.as_text()).kernels() == 1
        report = "".join(capfd.readouterr())
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
        assert "serialized" not in report  # ptxas's word for matmuls that it will not overlap
        assert "ignored" not in report  # as it says of a request for registers that it refuses
        return int(re.findall(r"Used (\d+) registers", report)[-1])

    return compiled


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
