"""The Mosaic GPU kernel through the real compiler. This needs JAX's CUDA plugin, but no GPU."""

import re
from functools import partial

import numpy as np
import pytest

from eaglejax.measure.hlo import Program

MULTIPROCESSOR_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # for each program
FP8 = "float8_e4m3fn"
LATENT = {"kv_heads": 1, "head_size": 576, "value_size": 512}


@pytest.fixture
def compile_kernel(card):
    import jax

    from eaglejax.ops.attention import paged_attention
    from tests.pallas.cases import abstract_arguments

    mesh = jax.sharding.Mesh(np.array([card]), ("model",))

    def compile_kernel(backend="mosaic", **shapes):
        options = {"backend": backend, "value_size": shapes.get("value_size")}
        attend = partial(paged_attention, scale=0.1, **options)
        jitted = jax.jit(attend, in_shardings=jax.NamedSharding(mesh, jax.P()))
        traced = jitted.trace(*abstract_arguments(**shapes))
        return traced.lower(lowering_platforms=("cuda",)).compile()

    return compile_kernel


@pytest.mark.parametrize(
    "shapes",
    [
        {},
        {"tokens": 1, "words": 1, "page_size": 64},
        {"tokens": 2048, "words": 4, "page_size": 1024},
        {"heads": 9, "kv_heads": 3, "head_size": 64},
        {"head_size": 256},
        {"head_size": 256, "heads": 8, "kv_heads": 4, "words": 1, "page_size": 64},
        {"head_size": 256, "words": 4, "page_size": 64},
        {"pool_dtype": FP8},
        {"pool_dtype": FP8, "heads": 9, "kv_heads": 3, "head_size": 64, "page_size": 64},
        {"pool_dtype": FP8, "head_size": 256, "page_size": 64},
        {**LATENT, "heads": 20, "tokens": 8, "words": 1, "page_size": 256},
        {**LATENT, "heads": 128, "tokens": 16},
        {**LATENT, "heads": 16, "pool_dtype": FP8, "page_size": 64},
        {**LATENT, "heads": 32, "head_size": 320, "value_size": 256},
    ],
    ids=str,
)
def test_compiles_without_spills_or_a_copy_of_the_pool(compile_kernel, monkeypatch, capfd, shapes):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    compiled = compile_kernel(**shapes)
    report = "".join(capfd.readouterr())
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
    assert "serialized" not in report  # ptxas's word for products that it will not overlap
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 4


@pytest.mark.parametrize("pool_dtype", ["bfloat16", FP8])
def test_two_programs_fit_on_a_multiprocessor(compile_kernel, monkeypatch, tmp_path, pool_dtype):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_MLIR_PASSES", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    compile_kernel(tokens=32, words=1, pool_dtype=pool_dtype)
    dumps = "".join(path.read_text(errors="replace") for path in tmp_path.iterdir())
    shared = max(map(int, re.findall(r"memref<(\d+)xi8", dumps)))
    assert 2**16 < shared < MULTIPROCESSOR_SHARED_BYTES // 2 - RESERVED_SHARED_BYTES


@pytest.mark.parametrize("kernel", ["gpu", "mosaic"])
@pytest.mark.parametrize("is_latent", [False, True])
def test_each_kernels_trial_compiles(kernel, is_latent, card):
    """With the engine's options. Otherwise every start on a real card would fall back."""
    import jax

    from eaglejax.compile.key import step_options
    from eaglejax.ops import selftest
    from eaglejax.ops.attention import xla
    from eaglejax.ops.attention.backends import kernel_attend
    from eaglejax.ops.attention.selftest import AttentionShape, _scaled, selftest_cases

    placed = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(card))
    sizes, value_size = ((20, 1, 576), 512) if is_latent else ((32, 8, 128), None)
    reference, attend = (_scaled(each, value_size) for each in (xla.attend, kernel_attend(kernel)))
    for case in selftest_cases(AttentionShape(*sizes, "bfloat16", 128, 32, value_size)):
        arguments = jax.tree.map(lambda x: placed(x.shape, x.dtype), (np.int32(2), *case))
        assert not Program(selftest._compiled(reference, arguments, {}).as_text()).kernels()
        program = selftest._compiled(
            attend, arguments, step_options("cuda", graph_loops=True)
        ).as_text()
        assert Program(program).kernels() == 1
        assert not Program("\n" + program[program.index("ENTRY") :]).kernels()  # it is in the loop
