"""Each kernel under its device's lowering rules, which the interpreters do not apply."""

import jax
import pytest

from eaglejax.errors import EaglejaxError
from eaglejax.pallas.attention import tpu
from tests.pallas.cases import LATENT
from tests.pallas.lowered import H100, TPUS, assert_fits, buffer_bytes, lower_attention, tpu_kernels

SHAPES = [
    {},
    {"tokens": 1, "heads": 9, "kv_heads": 3, "head_size": 64, "dtype": "float32"},
    {"tokens": 100, "head_size": 512, "page_size": 24, "words": 3},
]
# Between them, each of the kernel's buffers is as large as `tpu.unsupported_reason` lets it be.
LARGEST = [
    {"tokens": 2048, "words": 4, "kv_heads": 32, "page_size": 128, "max_pages": 2**15},
    {"tokens": 2048, "words": 4, "head_size": 64, "kv_heads": 16, "dtype": "float32"},
    {"tokens": 2048, "words": 4, "head_size": 512, "kv_heads": 4, "dtype": "float32"},
    {"tokens": 2048, "words": 4, "head_size": 128, "kv_heads": 16, "page_size": 8},
]
LATENT_TPU = LATENT | {"head_size": 640}  # a TPU's rows are padded to whole lanes
LATENT_SHAPES = [
    LATENT_TPU | {"tokens": 8, "heads": 20, "page_size": 256},
    LATENT_TPU | {"tokens": 2048, "heads": 128, "page_size": 1024, "words": 4},
    LATENT_TPU | {"tokens": 2048, "heads": 64, "dtype": "float32"},
]


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize("shapes", [*SHAPES, {"dtype": "float16"}, LATENT], ids=str)
def test_the_triton_kernel_lowers(shapes):
    assert "triton" in lower_attention(H100, "gpu", **shapes)


@pytest.mark.parametrize(
    ("chip", "shapes"),
    [
        *((chip, LARGEST[0]) for chip in TPUS),
        *(("v5e", shapes) for shapes in SHAPES),
        *(("v6e", shapes) for shapes in LARGEST[1:]),
        *((chip, shapes) for chip in ("v5e", "v6e") for shapes in LATENT_SHAPES),
    ],
    ids=str,
)
def test_the_tpu_kernel_lowers_and_its_buffers_fit(chip, shapes):
    ((module, _),) = tpu_kernels(lower_attention(TPUS[chip], **shapes))
    assert_fits(chip, module)


def test_the_buffers_are_counted_as_by_hand():
    """At Llama-3.1-8B's shapes: 8 KV heads, blocks of 128 rows, and buffers of 512 slots."""
    ((module, _),) = tpu_kernels(lower_attention(TPUS["v5e"]))
    block = 8 * 128 * 128
    queries_and_results, sights = 2 * 2 * block * 2, 2 * 128 * 128 * 4
    softmax, pages = 3 * block * 4, 2 * 512 * 8 * 256 * 2
    tables, lists = 2 * 2 * 8192 * 4, 8 * 128 * 4
    vmem = queries_and_results + sights + softmax + pages
    assert buffer_bytes(module) == {"vmem": vmem, "smem": tables + lists}


def test_a_tpu_with_little_scalar_memory_gets_plain_xla():
    v3 = jax.sharding.AbstractDevice("TPU v3", num_cores=1, platform="tpu")
    assert "tpu_custom_call" not in lower_attention(v3)
    with pytest.raises(EaglejaxError, match="before v4"):
        lower_attention(v3, "tpu")


def test_buffers_that_are_too_large_are_noticed(monkeypatch):
    monkeypatch.setattr(tpu, "SLOT_BLOCK_BYTES", 2**23)
    ((module, _),) = tpu_kernels(lower_attention(TPUS["v5e"], tokens=63, kv_heads=32))
    with pytest.raises(AssertionError):
        assert_fits("v5e", module)


@pytest.mark.parametrize(
    "shapes",
    [
        {},
        {"tokens": 1, "heads": 9, "kv_heads": 3, "head_size": 64, "page_size": 1024, "words": 1},
        {"tokens": 100, "head_size": 256, "page_size": 64, "words": 3},
        LATENT | {"heads": 20},
    ],
    ids=str,
)
def test_the_mosaic_gpu_kernel_lowers(shapes):
    assert "mosaic_gpu" in lower_attention(H100, "mosaic", **shapes)
