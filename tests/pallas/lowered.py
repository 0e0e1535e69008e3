"""Lowering for a device that is not here, and reading a TPU kernel out of the result."""

import base64
import json
import math
import re
from functools import partial

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.extend.mlir import ir
from jaxlib.mosaic.python import tpu as tpu_dialect

from eaglejax.ops.attention import paged_attention
from tests.pallas.cases import abstract_arguments

H100 = jax.sharding.AbstractDevice("NVIDIA H100", num_cores=None, platform="gpu")
# By the names of `pltpu.ChipVersion`.
TPUS = {
    chip: jax.sharding.AbstractDevice(kind, num_cores=1, platform="tpu")
    for chip, kind in (
        ("v5e", "TPU v5 lite"),
        ("v6e", "TPU v6 lite"),
        ("v5p", "TPU v5p"),
        ("7x", "TPU7x"),
    )
}
# A kernel that states no `vmem_limit_bytes` may get no more than this, however large the chip.
DEFAULT_VMEM_LIMIT = 16 * 2**20
_MEMREF = re.compile(r"memref<([\dx]+)x[a-z]+(\d+), #tpu.memory_space<([sv]mem)>>")


def mesh_of_one(device):
    return jax.sharding.AbstractMesh((1,), ("model",), abstract_device=device)


def lower_attention(device, backend="auto", **shapes):
    options = {"backend": backend, "value_size": shapes.get("value_size")}
    attend = jax.jit(partial(paged_attention, scale=0.1, **options))
    platform = "tpu" if device.platform == "tpu" else "cuda"
    with jax.sharding.use_abstract_mesh(mesh_of_one(device)):
        traced = attend.trace(*abstract_arguments(**shapes))
        return traced.lower(lowering_platforms=(platform,)).as_text()


def tpu_kernels(text):
    """Each one's Mosaic module, without source locations, and the rest of its settings."""
    for escaped in set(re.findall(r'@tpu_custom_call\(.*?backend_config = "(.*?)"', text)):
        settings = json.loads(re.sub(r"\\(\w\w)", lambda code: chr(int(code[1], 16)), escaped))
        settings["custom_call_config"].pop("debug_locations", None)
        body = base64.b64decode(settings["custom_call_config"].pop("body"))
        context = ir.Context()
        context.allow_unregistered_dialects = True
        tpu_dialect.register_dialect(context)
        yield ir.Module.parse(body, context).operation.get_asm(enable_debug_info=False), settings


def buffer_bytes(module):
    """By memory, in whole tiles, with two of each pipelined block. Temporaries are not listed."""
    arguments = re.search(r"\^bb0\((.*)\):", module)[1].split(", %")
    prefetched, scratch = (
        int(re.search(rf"{name} = (\d+)", module)[1])
        for name in ("scalar_prefetch", "scratch_operands")
    )
    buffers = [argument for argument in arguments if "memref" in argument]
    pipelined = buffers[prefetched : len(buffers) - scratch]
    allocated = [line.rpartition("->")[2] for line in module.splitlines() if "alloca" in line]
    totals = {"vmem": 0, "smem": 0}
    for sizes, bits, memory in _MEMREF.findall(" ".join(buffers + pipelined + allocated)):
        *outer, rows, lanes = 1, *map(int, sizes.split("x"))
        tile_rows = 8 if memory == "vmem" else 1
        padded = math.ceil(rows / tile_rows) * tile_rows * math.ceil(lanes / 128) * 128
        totals[memory] += math.prod(outer) * padded * int(bits) // 8
    return totals


def assert_fits(chip, module):
    """A quarter of each memory is left for the compiler's temporaries."""
    chip, used = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip), 1), buffer_bytes(module)
    assert 0 < used["vmem"] <= 0.75 * min(chip.vmem_capacity_bytes, DEFAULT_VMEM_LIMIT)
    assert 0 < used["smem"] <= 0.75 * chip.smem_capacity_bytes
