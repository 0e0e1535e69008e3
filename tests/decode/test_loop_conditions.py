"""Every loop of a compiled round has a condition that needs a kernel, even at one row.

A CUDA graph orders a loop only through its condition's kernels. The programs are compiled for the
device at hand: a CPU's compiler empties the same conditions as a GPU's.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax import sampling
from eaglejax.config import SpeculativeConfig
from eaglejax.decode.state import LOGPROBS_MODES, PROCESSED, RAW
from eaglejax.engine.capacity import EngineOptions
from eaglejax.engine.pair import Pair
from eaglejax.engine.steps import check, draft
from eaglejax.measure.ahead import AbsentEngine
from eaglejax.measure.devices import accelerator
from eaglejax.measure.hlo import Program
from eaglejax.measure.shapes import own_speculation, shaped_pair
from tests.goldens import golden
from tests.short_presets import FAMILIES, MTP_PRESETS, short_preset
from tests.tiny import RECURRENT, tiny_layer, tiny_pair

CHAIN = {"num_speculative_tokens": 2}  # so that drafting has one row too
HEADS = (
    "eagle1-bias",
    "eagle3-original",
    "peagle-speculators",
    "dflash-original",
    "dflash2-original",
    "dspark-deepspec",
)


def loops_without_kernels(lowered):
    conditions = Program(lowered.compile().as_text()).loop_conditions()
    assert conditions
    return [loop for loop, needs_kernel in conditions.items() if not needs_kernel]


def lowered_step(pair, step, logprobs_mode=RAW):
    """The engine's smallest: one sequence's draft, or one token's pass. Sampling is data in it."""
    sizes = {"max_model_len": 64, "max_num_seqs": 1, "num_blocks": 8}
    options = EngineOptions(**sizes, attention_backend="xla", logprobs_mode=logprobs_mode)
    platform = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    device = replace(accelerator("h100"), platform=platform, memory=2**40)
    return AbsentEngine(pair, options, device, jax.devices()[:1]).lower(step, batch=0)


def assert_all_need_kernels(pair):
    for step in (draft, check) if pair.head else (check,):
        assert loops_without_kernels(lowered_step(pair, step)) == []


@pytest.mark.parametrize("name", [*FAMILIES, *MTP_PRESETS])
def test_each_family_with_its_own_drafter(name, tmp_path):
    preset = short_preset(name, tmp_path)
    speculation = replace(own_speculation(preset), **CHAIN)
    assert_all_need_kernels(shaped_pair(preset, speculation, "auto"))


@pytest.mark.parametrize("name", HEADS)
def test_each_kind_of_head(name):
    case = golden(name)
    assert_all_need_kernels(Pair(case.target, case.head, SpeculativeConfig(**CHAIN)))


def test_the_default_tree_with_lookup_and_processed_logprobs():
    pair = Pair(golden().target, golden().head, SpeculativeConfig())
    for step in (draft, check):
        assert loops_without_kernels(lowered_step(pair, step, PROCESSED)) == []


@pytest.mark.parametrize("mode", LOGPROBS_MODES)
def test_generate(mode):
    target, _ = tiny_pair(RECURRENT, tiny_layer())
    generate = partial(eaglejax.generate, max_new_tokens=4, logprobs_mode=mode)
    settings = {"key": jax.random.key(0), "temperature": 1.0, "top_k": 5, "top_p": 0.9}
    lowered = jax.jit(generate).lower(target, None, np.int32([[1]]), np.int32([1]), **settings)
    assert loops_without_kernels(lowered) == []


def test_a_bare_any_is_found(monkeypatch):
    def while_any(pending, body, start):
        return jax.lax.while_loop(lambda carry: pending(carry).any(), body, start)

    monkeypatch.setattr(sampling, "_while_any", while_any)
    assert len(loops_without_kernels(lowered_step(Pair(golden().target), check))) == 2
