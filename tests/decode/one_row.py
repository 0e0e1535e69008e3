"""The engine's smallest steps, compiled from shapes, and the conditions of their loops."""

from dataclasses import replace

import jax

from eaglejax.config import PLAIN
from eaglejax.decode.state import RAW
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.steps import PROPOSE, VERIFY
from eaglejax.measure.aot import AotEngine
from eaglejax.measure.devices import accelerator
from eaglejax.measure.hlo import Program
from eaglejax.measure.shapes import abstract_models, preset_speculation
from tests.short_presets import short_preset

CHAIN = {"num_speculative_tokens": 2}  # so that drafting has one row too


def chain_pair(name, folder):
    preset = short_preset(name, folder)
    return abstract_models(preset, replace(preset_speculation(preset), **CHAIN), "auto", "bfloat16")


def loops_without_kernels(lowered):
    conditions = Program(lowered.compile().as_text()).loop_conditions()
    assert conditions
    return [loop for loop, needs_kernel in conditions.items() if not needs_kernel]


def lowered_step(pair, step, logprobs_mode=RAW, device=None):
    """One sequence's draft, or one token's pass. Its sampling settings are data."""
    sizes = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 1, "num_blocks": 8}
    options = EngineArgs(**sizes, attention_backend="xla", logprobs_mode=logprobs_mode)
    device = device or jax.devices()[0]
    platform = "cuda" if device.platform == "gpu" else device.platform
    kind = replace(accelerator("h100"), platform=platform, memory=2**40)
    return AotEngine(pair, options, kind, [device]).lower(step, batch=1, tree=PLAIN)


def assert_all_need_kernels(pair, **settings):
    for step in (PROPOSE, VERIFY) if pair.head else (VERIFY,):
        assert loops_without_kernels(lowered_step(pair, step, **settings)) == []
