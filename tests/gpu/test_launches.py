"""The launches that `eaglejax compile` counts, against the thunks that XLA makes for an H100."""

import re

import pytest

from eaglejax.measure.aot import AotEngine
from eaglejax.measure.devices import accelerator
from eaglejax.measure.hlo import Program
from eaglejax.measure.launches import own_launches
from eaglejax.measure.shapes import abstract_setup
from eaglejax.presets import read_config
from tests.short_presets import short_preset

CALLED = "(?:condition|body|true_computation|false_computation|branch_computations)"


def on_every_path(program, computation="ENTRY"):
    return sum(
        own_launches(program, each)
        + sum(on_every_path(program, name) for name in each.called(CALLED))
        for each in program.computation(computation)
    )


@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-4b-dflash"])
def test_each_instruction_that_is_counted_is_one_thunk(name, tmp_path, card):
    preset = short_preset(name, tmp_path)
    pair, options, _ = abstract_setup(preset, read_config(preset).arguments)
    engine = AotEngine(pair, options, accelerator("h100"), [card])
    for step, batch in engine.calls([1], context=1024):
        dump = tmp_path / step.name
        compiled = engine.lower(step, batch).compile({"xla_dump_to": str(dump)})
        (listed,) = dump.glob("*thunk_sequence.txt")
        thunks = re.findall(r"^\s*(?:\d+: )?(k[A-Z]\w+)", listed.read_text(), re.MULTILINE)
        launched = [thunk for thunk in thunks if thunk != "kSequential"]
        assert on_every_path(Program(compiled.as_text())) == len(launched)
