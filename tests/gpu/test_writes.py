"""The kernels that write to KV pools, through the real compiler. This needs no GPU."""

import re
from functools import partial

import numpy as np
import pytest

from eaglejax.measure.hlo import Program

FP8 = "float8_e4m3fn"
LATENT = {"kv_heads": 1, "head_size": 576, "value_size": 512}


@pytest.fixture
def compile_cleanly(card, monkeypatch, capfd):
    """Compiles a function that is given its pools first. Nothing may spill, or copy a pool."""
    import jax

    placed = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(card))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def compile_cleanly(function, *arguments):
        shapes = jax.tree.map(lambda x: placed(x.shape, x.dtype), arguments)
        traced = jax.jit(function, donate_argnums=0).trace(*shapes)
        compiled = traced.lower(lowering_platforms=("cuda",)).compile()
        assert set(re.findall(r"(\d+) bytes spill", "".join(capfd.readouterr()))) == {"0"}
        pools, memory = jax.tree.leaves(arguments[0]), compiled.memory_analysis()
        pool_bytes = pools[0].size * pools[0].dtype.itemsize
        assert memory.alias_size_in_bytes == len(pools) * pool_bytes
        assert memory.temp_size_in_bytes < pool_bytes / 2
        return compiled.as_text()

    return compile_cleanly


GEMMA = {"norm_offset": 1.0, "query_gain": 16.0, "value_norm": True}
LAYERS = {
    "Qwen3-8B": {},
    "one token, FP8": {"tokens": 1, "words": 1, "pool_dtype": FP8},
    "a prompt of Qwen3-14B": {"tokens": 2048, "heads": 40, "page_size": 64},
    "SmolLM2, FP8": {
        "heads": 9, "kv_heads": 3, "head_size": 64, "has_norms": False, "pool_dtype": FP8
    },
    "Gemma": {"heads": 8, "kv_heads": 4, "head_size": 256, "settings": GEMMA},
    "Qwen3.5": {"heads": 24, "kv_heads": 4, "head_size": 256, "pairs": 32},
    "a group of 16": {"heads": 64, "kv_heads": 4},
}  # fmt: skip


@pytest.mark.parametrize("name", LAYERS)
def test_norms_rope_and_the_write_are_one_kernel_in_place(compile_cleanly, name):
    from eaglejax.ops.attention.writes import norm_rope_attention
    from tests.pallas.cases import abstract_layer

    def attend(pool, qkv, norm_rope, *others):
        return norm_rope_attention(qkv, norm_rope, pool, *others, scale=0.1)

    text = compile_cleanly(attend, *abstract_layer(**LAYERS[name]))
    assert "norm_rope_kv_write" in text
    assert Program(text).kernels() == 2
    assert "rsqrt(" not in text


@pytest.mark.parametrize(
    ("count", "shapes"),
    [
        (36, {}),
        (2, {"head_size": 64, "pool_dtype": FP8}),
        (2, {"head_size": 32}),
        (17, LATENT),
        (2, LATENT | {"pool_dtype": FP8}),
    ],
    ids=str,
)
def test_one_kernel_moves_every_pools_rows_in_place(compile_cleanly, count, shapes):
    from eaglejax.ops.attention.layout import Moves
    from eaglejax.ops.attention.writes import move_in_pools
    from tests.pallas.cases import abstract_layer

    pool, _, _, places, metadata = abstract_layer(**shapes)
    moves = Moves(metadata.query_starts, places, places, most=32)
    text = compile_cleanly(partial(move_in_pools, backend="auto"), [pool] * count, moves)
    assert Program(text).kernels() == 1


def test_the_self_tests_compile(card):
    """Otherwise every start on a real card would fall back."""
    import jax

    from eaglejax.compile.key import step_options
    from eaglejax.ops import selftest
    from eaglejax.ops.attention.write_selftest import MoveCase, WriteCase
    from tests.pallas.cases import abstract_layer

    pool, (q, _, _), norm_rope, _, _ = abstract_layer()
    placed = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(card))
    for case in WriteCase.of(q, norm_rope, pool), MoveCase.of([pool] * 3):
        given = np.int32(2), *case.arguments()
        arguments = jax.tree.map(lambda x: placed(x.shape, x.dtype), given)
        for function, kernels in (case.reference, 0), (case.kernel, 1):
            program = selftest._compiled(function, arguments, step_options("cuda", False))
            assert Program(program.as_text()).kernels() == kernels
