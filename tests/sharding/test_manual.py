"""The manual's example for several devices."""

from tests.manual import run_section
from tests.sharding.meshes import LENGTHS, prompts, shard_shape


def test_the_examples_run_on_a_mesh(saved_pair):
    tiny = {"Qwen/Qwen3-8B": saved_pair / "target", "path/to/head": saved_pair / "head"}
    given = {"prompt_ids": prompts(), "lengths": LENGTHS}
    names = run_section("docs/hardware.md#several-devices", tiny, **given)
    for target in (names["target"], names["llm"]._engine.loaded.target):
        assert shard_shape(target.layers[0].self_attn.q_proj.weight[...]) == (8, 32)
    assert names["out"].lengths.tolist() == [64] * 4
