"""The presets with latent or recurrent layers: what they keep, and that their steps lower."""

from dataclasses import replace

import jax
import pytest

from benchmarks.recurrent import measure_tree_memory
from eaglejax.config import TreeShape
from eaglejax.decode.setup import ACCELERATOR
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.memory import Hardware, fit_capacity
from eaglejax.errors import EaglejaxError
from eaglejax.kvcache.specs import PoolSizes
from eaglejax.measure.aot import AotEngine
from eaglejax.measure.devices import accelerator
from eaglejax.measure.shapes import abstract_setup
from eaglejax.models.sharding import bytes_on_each_device
from eaglejax.presets import read_config
from tests.measure.test_tpu_rounds import aliased
from tests.pallas.lowered import H100, TPUS, mesh_of_one
from tests.short_presets import MTP_PRESETS, short_preset

DEVICES = {"v5p": TPUS["v5p"], "h100": H100}
USUAL = ("deepseek-v3", "v5p"), ("qwen3.5-0.8b", "h100")


def shaped(name):
    return abstract_setup(name, read_config(name).arguments)[0]


def test_a_token_of_deepseek_v3_keeps_at_most_80_kib():
    cache = shaped("deepseek-v3").models.abstract_cache(PoolSizes(16, 4))
    assert bytes_on_each_device(cache) / 64 == (61 + 1) * (512 + 64) * 2 <= 80 * 1024


def test_states_and_pages_share_one_budget():
    pair, options = shaped("qwen3.5-27b"), EngineArgs()
    state = 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2)  # 147 MiB
    weights = bytes_on_each_device(pair.models)

    def fitted(gib, options=options, trees=ACCELERATOR.trees):
        hardware = Hardware(ACCELERATOR, [(gib * 2**30, 0)])
        capacity = fit_capacity(options, pair.models, trees, hardware=hardware)
        pools = bytes_on_each_device(pair.models.abstract_cache(capacity.sizes))
        slots = capacity.sequences + capacity.snapshots
        assert pools == slots * state + capacity.pool_tokens * (16 + 1) * 4 * 512 * 2
        assert 0.8 * gib * 2**30 < weights + pools < 0.9 * gib * 2**30
        return capacity

    short, roomy = fitted(76), fitted(288)
    assert 1 < short.snapshots < short.sequences < roomy.sequences == 128 < roomy.snapshots
    assert short.step_tokens < roomy.step_tokens == 2048
    assert fitted(76, replace(options, num_blocks=128)).sequences > short.sequences
    assert fitted(76, trees=[TreeShape(6, 4, 64)]).sequences >= short.sequences - 1
    assert fitted(288, replace(options, enable_prefix_caching=False)).snapshots == 8
    assert fitted(60).sequences > 1  # what JAX takes of an 80 GB card
    with pytest.raises(EaglejaxError, match=r"do not fit.*recurrent layers"):
        fitted(56)


@pytest.mark.exhaustive
def test_a_tree_of_32_nodes_takes_less_memory_than_two_states():
    assert measure_tree_memory(shaped("qwen3.5-0.8b").target, nodes=32) < 2


@pytest.mark.parametrize(
    ("name", "device"),
    [
        pytest.param(name, device, marks=() if (name, device) in USUAL else pytest.mark.exhaustive)
        for name in MTP_PRESETS
        for device in DEVICES
    ],
)
def test_a_round_lowers_with_its_pools_in_place(name, device, tmp_path):
    preset = short_preset(name, tmp_path)
    pair, options, _ = abstract_setup(preset, read_config(preset).arguments)
    engine = AotEngine(pair, options, accelerator(device), jax.devices()[:1])
    engine.abstract_mesh = mesh_of_one(DEVICES[device])
    for step, batch in engine.calls([1], context=1024):
        text, pools = engine.lower(step, batch).as_text(), engine.pools(step)
        assert len(pools) == (4 if "qwen" in name else 3)
        assert [shape for shape in aliased(text) if shape in pools] == pools
