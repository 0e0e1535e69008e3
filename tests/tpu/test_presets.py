"""Real models' steps through the real compiler. `make compile-presets` has the longer list."""

import json

import pytest

from eaglejax.cli.main import run
from tests.short_presets import short_preset

pytestmark = [
    pytest.mark.parametrize("mesh", ["v6e"], indirect=True),
    pytest.mark.usefixtures("mesh"),  # it fails where there is no libtpu
]


def compile_clean(capsys, config, *flags):
    assert run(["compile", "--config", str(config), "--device", "v6e", "--json", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    for step in report["steps"]:
        assert step["pools_in_place"]
        assert step["copies"] == step["vocabulary_sorts"] == step["vocabulary_gathers"] == []
    return report


def test_llama_8b_wastes_nothing_at_batch_1(capsys):
    report = compile_clean(capsys, "llama-3.1-8b")
    (step,) = report["steps"]
    assert report["tree"]["size"] == 32
    assert step["attention_kernels"] > 32  # the target's layers, and the head's
    assert report["weight_bytes"] > 2 * 8.03e9
    assert step["temporary_bytes"] < 0.05 * 2 * 8.03e9
    assert step["collectives"] == {}


def test_two_layers_of_llama_70b_compile_on_8_chips_at_batch_16_with_7_drafts(capsys, tmp_path):
    """With 128k tokens, gathering whole rows of logits would overflow VMEM."""
    config = short_preset("llama-3.3-70b", tmp_path, num_speculative_tokens=7)
    flags = "--batch", "16", "--tensor-parallel-size", "8", "--max-model-len", "4096"
    _, verify = compile_clean(capsys, config, *flags)["steps"]
    assert verify["collectives"]["all-to-all"] == 1
