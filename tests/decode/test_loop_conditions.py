"""Every loop of a compiled round has a condition that needs a kernel, even at one row.

A CUDA graph orders a loop only through its condition's kernels. The programs are compiled for the
device at hand: a CPU's compiler empties the same conditions as a GPU's.
"""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.config import SpeculativeConfig
from eaglejax.decode.state import LOGPROBS_MODES, PROCESSED
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.steps import PROPOSE, VERIFY
from eaglejax.measure.hlo import Program
from eaglejax.measure.shapes import abstract_models
from eaglejax.sampling import filters_cpu
from tests.decode.one_row import (
    CHAIN,
    assert_all_need_kernels,
    chain_pair,
    loops_without_kernels,
    lowered_step,
)
from tests.goldens import golden
from tests.short_presets import FAMILIES, MTP_PRESETS, short_preset
from tests.tiny import RECURRENT, tiny_layer, tiny_pair

HEADS = (
    "eagle1-bias",
    "eagle3-original",
    "peagle-speculators",
    "dflash-original",
    "dflash2-original",
    "dspark-deepspec",
)


@pytest.mark.parametrize("name", [*FAMILIES, *MTP_PRESETS])
def test_each_family_with_its_own_drafter(name, tmp_path):
    assert_all_need_kernels(chain_pair(name, tmp_path))


def test_gemma_4s_unified_form(tmp_path):
    """It has no preset. Nor has Qwen2, which is the target of the first of the heads below."""
    preset = Path(short_preset("gemma-4-26b-a4b", tmp_path))
    preset.write_text(preset.read_text().replace("type: gemma4\n", "type: gemma4_unified\n"))
    assert "gemma4_unified" in preset.read_text()
    assert_all_need_kernels(abstract_models(str(preset), None, "auto"))


@pytest.mark.parametrize("name", HEADS)
def test_each_kind_of_head(name):
    case = golden(name)
    assert_all_need_kernels(LoadedModels(case.target, case.head, SpeculativeConfig(**CHAIN)))


def test_lookup_alone():
    pair = LoadedModels(golden().target, None, SpeculativeConfig(method="ngram", **CHAIN))
    conditions = Program(lowered_step(pair, PROPOSE).compile().as_text()).loop_conditions()
    assert all(conditions.values())  # it has no loop of its own, but XLA may make one of a scatter


def test_the_default_tree_with_lookup_and_processed_logprobs():
    pair = LoadedModels(golden().target, golden().head, SpeculativeConfig())
    assert_all_need_kernels(pair, logprobs_mode=PROCESSED)


@pytest.mark.parametrize("mode", LOGPROBS_MODES)
def test_generate(mode):
    target, _ = tiny_pair(RECURRENT, tiny_layer())
    generate = partial(eaglejax.generate, max_new_tokens=4, logprobs_mode=mode)
    settings = {"key": jax.random.key(0), "temperature": 1.0, "top_k": 5, "top_p": 0.9}
    lowered = jax.jit(generate).lower(target, None, np.int32([[1]]), np.int32([1]), **settings)
    assert loops_without_kernels(lowered) == []


@pytest.mark.parametrize("batch", [1, 4])
def test_generate_with_a_head(batch):
    """On a CPU, four rows take plain steps before they draft."""
    generate = partial(eaglejax.generate, max_new_tokens=4, key=jax.random.key(0))
    prompts = np.ones((batch, 1), np.int32), np.ones(batch, np.int32)
    assert loops_without_kernels(jax.jit(generate).lower(*tiny_pair(tiny_layer()), *prompts)) == []


def test_a_bare_any_is_found(monkeypatch, request):
    def while_any(pending, body, start):
        return jax.lax.while_loop(lambda carry: pending(carry).any(), body, start)

    monkeypatch.setattr(filters_cpu, "_while_any", while_any)
    jax.clear_caches()  # the filters' traces are kept from one test to the next
    request.addfinalizer(jax.clear_caches)
    assert len(loops_without_kernels(lowered_step(LoadedModels(golden().target), VERIFY))) == 2
