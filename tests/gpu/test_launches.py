"""The launches that `eaglejax compile` counts, against the thunks that XLA makes for an H100."""

import re
from dataclasses import replace

import jax
import pytest

from eaglejax.measure.aot import AotEngine
from eaglejax.measure.devices import accelerator, compile_only_devices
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


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="older compilers take no CUDA version")
def test_a_round_is_one_cuda_graph_and_returns_only_donated_buffers(tmp_path, card):
    # With no driver's version, XLA assumes one too old to capture loops and custom calls.
    versions = 'gpu_device_info { driver_version: "13.0.0" runtime_version: "13.0.0"'
    kind = accelerator("h100")
    kind = replace(kind, description=kind.description.replace("gpu_device_info {", versions))
    preset = short_preset("qwen3-8b-dflash", tmp_path)
    pair, options, _ = abstract_setup(preset, read_config(preset).arguments)
    engine = AotEngine(pair, options, kind, compile_only_devices(kind, 1))
    (call,) = engine.calls([1], context=1024)
    lowered = engine.lower(*call)
    header, _, body = lowered.compile({"xla_dump_to": str(tmp_path)}).as_text().partition("\n")
    assert ".remat" not in body  # this head's pools are large enough to set that pass off
    assert header.count("-alias)") == len(jax.tree.leaves(lowered.out_info))
    (listed,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (k\w+)", listed.read_text(), re.MULTILINE) == ["kCommandBuffer"]
