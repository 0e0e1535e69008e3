"""Colab's cards, through the real compiler. Each run is a process, as it fixes JAX's platform."""

import json
import subprocess
import sys

import pytest

from tests.short_presets import short_preset


def compiled_steps(folder, preset, device, *flags):
    config = short_preset(preset, folder)
    command = "-m", "eaglejax", "compile", "--json", "--config", config, "--device", device
    return json.loads(subprocess.check_output([sys.executable, *command, *flags]))["steps"]


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        ("t4", ("--batch", "1", "--batch", "16")),
        ("t4", ("--speculative-config", "null")),  # one row is another kind of product
        ("t4", ("--speculative-config", "null", "--tensor-parallel-size", "2")),
        ("l4", ()),
        ("l4", ("--dtype", "half")),
    ],
)
def test_no_weight_is_copied(tmp_path, device, flags):
    for step in compiled_steps(tmp_path, "qwen3-4b", device, *flags):
        assert step["copies"] == []
        assert step["pools_in_place"]
        assert bool(step["attention_kernels"]) == (device == "l4")


@pytest.mark.parametrize("preset", ["qwen3-4b-dflash", "qwen3-4b-dspark"])
def test_a_block_head_on_a_mesh_copies_no_weight_and_gathers_no_vocabulary(tmp_path, preset):
    flags = "--batch", "1", "--batch", "32", "--tensor-parallel-size", "2"
    for step in compiled_steps(tmp_path, preset, "a100", *flags):
        assert step["copies"] == []
        assert step["pools_in_place"]
        assert step["attention_kernels"]
        assert not step["vocabulary_sorts"] + step["vocabulary_gathers"]


@pytest.mark.parametrize(
    ("device", "cards", "kernels"), [("a100", 2, 4), ("l4", 1, 4), ("t4", 1, 0)]
)
def test_experts_get_their_kernel_where_the_card_has_one(tmp_path, device, cards, kernels):
    flags = "--tensor-parallel-size", str(cards), "--speculative-config", "null"
    (verify,) = compiled_steps(tmp_path, "qwen3-30b-a3b", device, *flags)
    assert verify["product_kernels"] == kernels


def test_under_float32_arithmetic_a_t4_is_seen_to_copy_them(tmp_path):
    assert len(compiled_steps(tmp_path, "gemma-3-4b", "t4")[-1]["copies"]) >= 2 * 7
