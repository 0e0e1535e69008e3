"""FP8 caches, FP8 activations and an H100's largest step, through the real compiler."""

import re
from dataclasses import replace

import jax
import pytest

from eaglejax.measure.devices import accelerator, compile_only_devices
from eaglejax.measure.hlo import Program
from eaglejax.ops.matmul import project
from eaglejax.quantised import FP8, QuantisedWeight
from tests.gpu.test_quantised import report
from tests.short_presets import short_preset


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        ("t4", ()),
        ("a100", ("--tensor-parallel-size", "2")),
        ("l4", ()),
        ("h100", ("--attention-backend", "gpu")),
    ],
)
def test_an_fp8_pool_is_read_and_written_in_place(tmp_path, device, flags):
    found = report(short_preset("qwen3-4b", tmp_path), device, "--kv-cache-dtype", "fp8", *flags)
    for step in found["steps"]:
        assert step["copies"] == []
        assert step["pools_in_place"]
        assert step["temporary_bytes"] < 2**28  # no pool is widened
        assert bool(step["attention_kernels"]) == (device != "t4")


@pytest.mark.parametrize("by_triton", [True, False])
def test_a_large_step_multiplies_fp8_by_fp8_with_precise_sums(by_triton):
    """On a card, XLA's autotuner chooses between its own Triton matmul and cuBLASLt."""
    h100, opening = accelerator("h100"), "gpu_device_info {"
    # XLA calls cuBLASLt in FP8 only if it knows that CUDA is recent.
    description = h100.description.replace(opening, f'{opening} runtime_version: "12.8.0"')
    (card,) = compile_only_devices(replace(h100, description=description), 1)

    def shape(*sizes, dtype):
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=jax.sharding.SingleDeviceSharding(card))

    parts = shape(12288, 4096, dtype=FP8), shape(12288, 1, dtype="float32")
    operands = shape(512, 4096, dtype="bfloat16"), QuantisedWeight(*parts, fp8_inputs=True)
    lowered = jax.jit(project).trace(*operands).lower(lowering_platforms=("cuda",))
    compiled = lowered.compile({"xla_gpu_enable_triton_gemm": by_triton})
    text = compiled.as_text()
    if by_triton:
        assert re.search(r"gemm_fusion\S* \(\S+ f8e4m3fn\S+ \S+ f8e4m3fn", text)
        assert "operand_precision={highest,highest}" in text
    else:
        assert "__cublas$lt$matmul$f8" in text
        assert '"operand_precision":["HIGHEST","HIGHEST"]' in text
    assert Program(text).copies({parts[0].shape}) == []
    assert compiled.memory_analysis().temp_size_in_bytes < parts[0].size


def test_the_largest_default_step_of_an_h100_fits_beside_its_pool(tmp_path):
    speculation = '{"num_speculative_tokens": 6, "eagle_topk": 4, "num_draft_tokens": 8}'
    flags = "--batch", "512", "--context", "256", "--speculative-config", speculation
    assert report(short_preset("qwen3-8b", tmp_path), "h100", *flags)["fits"]
