"""`make accelerator-check` runs these on a device. Here they run at a tiny size."""

import pytest
import yaml

from benchmarks import attention
from benchmarks.round import SAMPLING, STEPS, Decoder, random_pair
from eaglejax.presets import PRESETS

SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "backbone_hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "head_dim": 16,
    "global_head_dim": 16,
    "num_attention_heads": 8,
    "n_routed_experts": 8,
    "vocab_size": 256,
    "draft_vocab_size": 128,
}


def shrunk(shapes):
    return {
        key: shrunk(value) if isinstance(value, dict) else SMALL.get(key, value)
        for key, value in shapes.items()
    }


@pytest.mark.parametrize(("name", "method"), [("mistral-7b", None), ("glm-4.5-air", "mtp")])
def test_every_timed_round_emits_with_the_presets_own_drafter(tmp_path, name, method):
    preset = shrunk(yaml.safe_load((PRESETS / f"{name}.yaml").read_text()))
    (config := tmp_path / "small.yaml").write_text(yaml.dump(preset))
    pair = random_pair(str(config))
    assert (pair.head and pair.head.config.method) == method

    decoder = Decoder(pair, context=8, most=1)
    decoder.seconds_a_step(1, SAMPLING["greedy"])
    sequences = decoder.runner.state.sequences
    assert sequences.lengths[0] > 8 + STEPS
    assert not sequences.finished[0]


def test_attention_is_timed_for_both_rivals(monkeypatch, capsys):
    flags = "--heads 2 --kv-heads 1 --head-size 16 --context 64 --layers 1 --dtype float32"
    monkeypatch.setattr("sys.argv", ["attention", *flags.split()])
    monkeypatch.setattr(attention, "WORKLOADS", {"tree": (2, 32, True)})
    attention.main()
    name, *times = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, len(times)) == ("tree", 2)
