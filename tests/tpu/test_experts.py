"""The experts' grouped matmul through the real compiler."""

from functools import partial

import jax
import pytest

from eaglejax.measure.hlo import Program
from eaglejax.ops.moe import run_experts
from tests.tpu.compiler import compile_for


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "dtype"),
    [(1, 2048, 768, "bfloat16"), (2048, 4096, 1408, "bfloat16"), (2048, 2048, 768, "float32")],
)
def test_both_products_are_kernels_and_no_stack_is_copied(mesh, tokens, hidden, inner, dtype):
    shaped = partial(jax.ShapeDtypeStruct, dtype=dtype)
    stacks = shaped((32, 2 * inner, hidden)), shaped((32, hidden, inner))
    rows = shaped((tokens, hidden)), shaped((tokens, 8), dtype="int32")
    run = partial(run_experts, activation="silu", among=32)
    program = Program(compile_for(mesh, run, *rows, stacks).as_text())
    assert program.kernels("experts_product") == program.kernels() == 2
    assert program.copies({stack.shape for stack in stacks}) == []
