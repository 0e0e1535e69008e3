"""The parts of `make accelerator-check` that could mislead. `REHEARSE=1` runs the whole of it."""

import json
from types import SimpleNamespace

import pytest

from benchmarks.device import step
from benchmarks.device.harness import STEPS, TREES, Decoder, random_models
from benchmarks.device.sizes import Sizes, tiny_preset


@pytest.mark.parametrize(
    ("name", "method"),
    [pytest.param("mistral-7b", None, marks=pytest.mark.exhaustive), ("glm-4.5-air", "mtp")],
)
def test_every_timed_round_emits_with_the_presets_own_drafter(tmp_path, name, method):
    pair = random_models(tiny_preset(name, tmp_path))
    assert (pair.head and pair.head.config.method) == method

    decoder = Decoder(pair, TREES[8], context=8)
    decoder.seconds_per_round(1, TREES[8])
    sequences = decoder.runner.state.sequences
    assert sequences.lengths[0] > 8 + STEPS
    assert not sequences.finished[0]


def test_a_step_that_fails_keeps_its_rows_and_the_other_steps(tmp_path, monkeypatch):
    def measure(sizes):
        yield {"ms": 1.5}
        raise MemoryError

    modules = SimpleNamespace(import_module=lambda name: SimpleNamespace(measure=measure))
    monkeypatch.setattr(step, "importlib", modules)
    (path := tmp_path / "report.json").write_text('{"host": {"finished": true}}')
    with pytest.raises(MemoryError):
        step.run_step("rounds", Sizes(is_rehearsal=True), path, "abc123")
    report = json.loads(path.read_text())
    assert report["host"] == {"finished": True}
    assert (report["rounds"]["finished"], report["rounds"]["rows"]) == (False, [{"ms": 1.5}])


@pytest.mark.cpu_only
def test_a_cpu_is_not_reported_as_an_accelerator(tmp_path):
    with pytest.raises(SystemExit, match="no TPU or GPU"):
        step.run_step("bandwidth", Sizes(), tmp_path / "report.json", "abc123")
    assert not list(tmp_path.iterdir())
