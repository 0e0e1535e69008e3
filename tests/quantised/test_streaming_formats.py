"""Each kind of checkpoint is packed for Hopper's streaming matmul, and gives the same products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaglejax
from eaglejax.decode.weight_format import Device
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import LoadedModels, prepared
from eaglejax.ops.matmul import project
from eaglejax.ops.matmul.streaming_weight import Format, is_streaming
from tests.hopper import pretend_hopper
from tests.models.folders import llama, random_tensors
from tests.quantised.packers import (
    awq,
    compressed,
    fp8,
    gptq,
    is_projection,
    unpacked,
    weights_of,
    write,
    write_both,
)

pytestmark = pytest.mark.cpu_only

WIDTH = 384  # a step and a half, so the inputs are padded
MLP = "layers.0.mlp.gate_proj.weight", "layers.0.mlp.up_proj.weight"

# A checkpoint's format, or a `quantization`; then the codes, group and zero points once packed.
CASES = {
    "fp8-tensor": (fp8(), "fp8", 0, False),
    "fp8-channel": (fp8(by=1), "fp8", 0, False),
    "fp8-block": (fp8((128, 128), "weight_scale_inv"), "fp8", 128, False),
    "fp8-short-blocks": (fp8((96, 256), "weight_scale_inv"), "fp8", 128, False),
    "ct-float-group": (compressed("float", 8, "group", 64), "fp8", 64, False),
    "ct-int8": (compressed("int", 8, "channel"), "int8", 0, False),
    "ct-int8-asymmetric": (compressed("int", 8, "channel", symmetric=False), "int8", 256, True),
    "ct-pack4": (compressed("pack", 4, "group", 128), "int4", 128, False),
    "ct-pack4-actorder": (compressed("pack", 4, "group", 32, False, "group"), "int4", 32, True),
    "awq": (awq(128), "int4", 128, True),
    "awq-whole-row": (awq(-1), "int4", 256, True),
    "gptq4-desc-act": (gptq(4, 128, desc_act=True), "int4", 128, True),
    "gptq4-whole-row": (gptq(4, -1, sym=True), "int4", 0, False),
    "gptq8-v2": (gptq(8, 128, version="gptq_v2"), "int8", 128, True),
    "rounded-to-int8": ("int8", "int8", 32, False),
    "rounded-to-fp8": ("fp8", "fp8", 0, False),
}


def load(folder, form):
    """Load a model whose projections are all square. Also return the values they stand for."""
    config, tensors = llama(1)
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "head_dim": WIDTH // 4}
    config |= {"num_key_value_heads": 4}
    shapes = {name: (*each.shape[:-1], WIDTH) for name, each in tensors.items()}
    shapes |= {name: (WIDTH, WIDTH) for name in shapes if "_proj" in name}
    tensors = random_tensors(shapes)
    if isinstance(form, str):
        target = eaglejax.load_target(write(folder, config, tensors), "bfloat16", quantization=form)
        return target, {name: unpacked(weight) for name, weight in weights_of(target).items()}
    quantised, plain = write_both(folder, config, tensors, form)
    return eaglejax.load_target(quantised, "bfloat16"), weights_of(eaglejax.load_target(plain))


def projections_on_hopper(target):
    with pretend_hopper(pads_freely=False):
        weights = weights_of(prepared(LoadedModels(target), EngineArgs(), Device.of(None)).target)
    return {name: weights[name] for name in weights if is_projection(name.removesuffix(".weight"))}


@pytest.mark.parametrize("name", CASES)
def test_projections_are_packed_with_no_stored_copy_and_multiply_as_before(name, tmp_path):
    form, codes, group, has_zeros = CASES[name]
    target, values = load(tmp_path, form)
    weights = projections_on_hopper(target)
    held = [(weight.packed.format, weight.stored) for weight in weights.values()]
    assert held == [(Format(codes, WIDTH, group, has_zeros), None)] * 7

    x = np.random.default_rng(0).normal(size=(3, WIDTH)).astype(jnp.bfloat16)
    multiply = jax.jit(project, static_argnames="out_dtype")
    for key, found in zip(
        MLP, multiply(x, *map(weights.get, MLP), out_dtype="float32"), strict=True
    ):
        wanted = np.float32(x) @ np.asarray(values[key]).T
        # A group's scale, and each weight, are rounded to bfloat16.
        assert np.linalg.norm(found - wanted) < 2**-8 * np.linalg.norm(wanted)


def test_groups_of_under_32_weights_are_left_as_they_are_stored(tmp_path):
    target, _ = load(tmp_path, compressed("pack", 4, "group", 16))
    assert not any(map(is_streaming, projections_on_hopper(target).values()))
