import math

import pytest

from eaglejax.decode.setup import ACCELERATOR
from eaglejax.measure.bounds import weight_leaves
from eaglejax.measure.shapes import abstract_setup
from eaglejax.presets import preset_for, preset_names, read_config

# The published sizes, in billions; of a multimodal model, its text model's.
PARAMETERS = {
    "deepseek-v3": 671.03,
    "gemma-3-4b": 3.88,
    "gemma-4-26b-a4b": 25.23,
    "gemma-4-e4b": 7.46,
    "glm-4.5-air": 106.85,
    "glm-4.7-flash": 29.94,
    "kimi-k2": 1026.41,
    "llama-3.1-8b": 8.03,
    "llama-3.3-70b": 70.55,
    "mistral-7b": 7.24,
    "qwen3-1.7b": 1.72,
    "qwen3-30b-a3b": 30.53,
    "qwen3-4b": 4.02,
    "qwen3-8b": 8.19,
    "qwen3-8b-awq": 8.19,
    "qwen3-next-80b": 79.67,
    "qwen3.5-0.8b": 0.75,
    "qwen3.5-27b": 26.9,
    "qwen3.5-35b-a3b": 34.66,
    "qwen3.8-27b": 26.9,
    "smollm2-135m": 0.13,
}
# Each has the target of the preset that it is named after. Its method, and its longest draft:
BLOCKS = {
    "llama-3.1-8b-dflash": ("dflash", 9),
    "qwen3-4b-dflash": ("dflash", 15),
    "qwen3-4b-dflash-deepspec": ("dflash", 7),
    "qwen3-4b-dspark": ("dspark", 7),
    "qwen3-8b-dflash": ("dflash", 15),
    "qwen3-8b-dflash-deepspec": ("dflash", 7),
    "qwen3-8b-dflash-redhat": ("dflash", 7),
    "qwen3-8b-dspark": ("dspark", 7),
}
METHODS = dict.fromkeys(("gemma-3-4b", "gemma-4-26b-a4b", "kimi-k2", "mistral-7b")) | {
    name: "mtp"
    for name in PARAMETERS
    if name.startswith(("deepseek", "gemma-4-e4b", "glm", "qwen3-next", "qwen3."))
}


def test_the_presets_are_found_by_name_and_by_target():
    assert preset_names() == sorted(PARAMETERS | BLOCKS)
    assert (preset_for("qwen/qwen3-4B"), preset_for("some/other")) == ("qwen3-4b", None)
    assert preset_for("mistralai/Mistral-7B-Instruct-v0.1") is None  # it has no head to offer


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_presets_shapes_build_its_pair_without_weights(name):
    pair, _, _ = abstract_setup(name.upper(), read_config(name).arguments)
    weights = sum(math.prod(leaf.shape) for leaf in weight_leaves(pair.target))
    assert round(weights / 1e9, 2) == PARAMETERS[name]
    assert (pair.head and pair.head.config.method) == METHODS.get(name, "eagle3")
    if name not in METHODS:
        head, narrow = pair.head.config, name == "llama-3.3-70b"
        assert head.own_embedding == narrow
        assert head.hidden_size == (6144 if narrow else pair.target.config.hidden_size)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_heads_preset_builds_it_for_the_same_target(name):
    pair, _, _ = abstract_setup(name, read_config(name).arguments)
    assert read_config(name).shapes["target"] == read_config(name.split("-d")[0]).shapes["target"]
    assert (pair.head.config.method, pair.trees_for(ACCELERATOR)[-1].depth) == BLOCKS[name]
    if name == "qwen3-8b-dflash":  # the published size, in millions
        assert round(sum(leaf.size for leaf in weight_leaves(pair.head)) / 1e6) == 1049
