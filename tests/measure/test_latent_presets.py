"""The presets with latent attention: what a token keeps, and that their steps lower."""

import jax
import pytest
import yaml

from eaglejax.kvcache.sizes import PoolSizes
from eaglejax.measure.ahead import AbsentEngine
from eaglejax.measure.devices import accelerator
from eaglejax.measure.shapes import shaped_engine
from eaglejax.models.sharding import bytes_on_each_device
from eaglejax.presets import PRESETS, read_config
from tests.measure.test_tpu_rounds import aliased
from tests.pallas.lowered import H100, TPUS, mesh_of_one

DEVICES = {"v5p": TPUS["v5p"], "h100": H100}


def test_a_token_of_deepseek_v3_keeps_at_most_80_kib():
    pair = shaped_engine("deepseek-v3", read_config("deepseek-v3").arguments)[0]
    cache = pair.models.abstract_cache(PoolSizes(16, 4))
    assert bytes_on_each_device(cache) / 64 == (61 + 1) * (512 + 64) * 2 <= 80 * 1024


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["deepseek-v3", "glm-4.7-flash"])
@pytest.mark.parametrize(("method", "pool_counts"), [("ngram", [0, 2]), ("mtp", [1, 3])])
def test_a_round_lowers_with_its_pools_in_place(method, pool_counts, name, device, tmp_path):
    preset = yaml.safe_load((PRESETS / f"{name}.yaml").read_text())
    preset["speculative_config"] = {"method": method}
    preset["shapes"]["target"] |= {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    (path := tmp_path / "short.yaml").write_text(yaml.dump(preset))
    pair, options, _ = shaped_engine(str(path), read_config(str(path)).arguments)
    engine = AbsentEngine(pair, options, accelerator(device), jax.devices()[:1])
    engine.abstract_mesh = mesh_of_one(DEVICES[device])
    calls = engine.calls([1], context=1024)
    assert [len(engine.pools(step)) for step, _ in calls] == pool_counts
    for step, batch in calls:
        text, pools = engine.lower(step, batch).as_text(), engine.pools(step)
        assert [shape for shape in aliased(text) if shape in pools] == pools
