"""The TPU kernel through the real compiler."""

import math
import re
from functools import partial

import pytest

from eaglejax.ops.attention import paged_attention
from eaglejax.ops.attention.layout import move_rows, write_rows
from tests.pallas.cases import abstract_arguments
from tests.tpu.compiler import compile_for


def compile_kernel(mesh, **shapes):
    attend = partial(paged_attention, scale=0.1, backend="tpu")
    compiled = compile_for(mesh, attend, *abstract_arguments(**shapes))
    assert "tpu_custom_call" in compiled.as_text()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "dtype"),
    [
        (32, 8, 64, "bfloat16"),
        (9, 3, 64, "float32"),
        (9, 3, 128, "bfloat16"),
        (32, 8, 128, "float32"),
        (32, 8, 256, "bfloat16"),
        (9, 3, 256, "float32"),
        (9, 3, 512, "bfloat16"),
        (32, 8, 512, "float32"),
    ],
)
def test_kernel_compiles(mesh, heads, kv_heads, head_size, dtype):
    compile_kernel(mesh, heads=heads, kv_heads=kv_heads, head_size=head_size, dtype=dtype)


@pytest.mark.parametrize("mesh", ["v5e"], indirect=True)  # it allows a kernel the least memory
@pytest.mark.parametrize(
    "shapes",
    [
        {"tokens": 1, "words": 1},
        {"tokens": 2048, "words": 4, "kv_heads": 1},
        {"kv_heads": 32},
        {"head_size": 192},
        {"page_size": 8, "max_pages": 2**15},
        {"page_size": 24, "max_pages": 3},
        {"page_size": 512},
    ],
    ids=str,
)
def test_kernel_compiles_at_its_limits(mesh, shapes):
    compile_kernel(mesh, **shapes)


@pytest.mark.parametrize(
    "shapes", [{}, {"heads": 9, "kv_heads": 3, "head_size": 64, "dtype": "float32"}], ids=str
)
def test_a_step_updates_its_pool_in_place(mesh, shapes):
    def step(q, pool, seen, pages, offsets):
        kv = q[:, : pool.shape[1]]
        pool = write_rows(pool, pages, offsets, kv, kv)
        out = paged_attention(q, pool, seen, scale=0.1)
        accepted = out.argmax(-1)[:, 0]
        return out, move_rows(pool, pages[accepted], offsets[accepted], pages, offsets)

    q, pool, seen = abstract_arguments(**shapes)
    indices = seen.tree_start
    compiled = compile_for(mesh, step, q, pool, seen, indices, indices, donate_argnums=1)

    pool_bytes = pool.size * pool.dtype.itemsize
    assert "tpu_custom_call" in compiled.as_text()
    assert compiled.memory_analysis().alias_size_in_bytes == pool_bytes
    assert compiled.memory_analysis().temp_size_in_bytes < pool_bytes / 20
    for shape in re.findall(r"\[([\d,]+)\]\S* (?:copy|transpose)\(", compiled.as_text()):
        assert math.prod(map(int, shape.split(","))) < pool.size
