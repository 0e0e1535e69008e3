"""Recurrent layers, through the real compiler for an H100. This needs no GPU."""

import re
from functools import partial

import jax
import numpy as np
import pytest

from eaglejax.compile.key import step_options
from eaglejax.config import PLAIN
from eaglejax.measure.aot import ROUND, VERIFY
from eaglejax.measure.hlo import Program
from eaglejax.ops import selftest
from eaglejax.ops.recurrent.layout import HeadShape
from eaglejax.ops.recurrent.selftest import Case
from tests.gpu.test_hopper import engine_for
from tests.short_presets import short_preset


def eight_layers(name, folder, card, **options):
    return engine_for(short_preset(name, folder, layers=8), card, **options)


@pytest.mark.parametrize("name", ["qwen3.5-0.8b", "qwen3.5-27b"])
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("tree", [PLAIN, None], ids=["plain", "trees"])
def test_a_layer_takes_few_kernels_and_no_loop(name, batch, tree, tmp_path, card):
    step = ROUND if (batch, tree) == (1, None) else VERIFY
    report = eight_layers(name, tmp_path, card).compile(step, batch, 1024, tree)
    layer = report.launches.layers["recurrent"]
    assert len(layer) <= 22
    assert {launch.kind for launch in layer} == {"small", "matmul"}
    assert report.pools_in_place
    assert not report.copies


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("tree", [PLAIN, None], ids=["plain", "trees"])
def test_plain_jax_copies_no_pool_and_holds_few_states_at_once(batch, tree, tmp_path, card):
    step = ROUND if (batch, tree) == (1, None) else VERIFY
    engine = eight_layers("qwen3.5-27b", tmp_path, card, attention_backend="gpu")
    report = engine.compile(step, batch, 1024, tree)
    assert not report.copies
    if tree == PLAIN:
        assert "loop" not in {launch.kind for launch in report.launches.layers["recurrent"]}
    if (batch, tree) == (16, PLAIN):  # there are six layers, whose states are 3 MiB each
        assert report.temporary_bytes < 3 * batch * 3 * 2**20


def test_temporaries_do_not_grow_with_the_context(tmp_path, card):
    engines = (
        eight_layers("qwen3.5-27b", tmp_path, card, max_model_len=length, max_num_seqs=16)
        for length in (4096, 131_072)
    )
    short, long = (engine.compile(VERIFY, 16, 1024).temporary_bytes for engine in engines)
    assert long < 1.05 * short


@pytest.mark.parametrize("group", [1, 3])
def test_the_self_test_compiles_with_no_spills(group, card, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    case = Case(HeadShape(group, 128, 128, 4, "bfloat16"))
    placed = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(card))
    arguments = jax.tree.map(lambda x: placed(x.shape, x.dtype), (np.int32(2), *case.arguments()))
    for function, kernels in (case.reference, 0), (case.kernel, 2):
        program = selftest._compiled(function, arguments, step_options("cuda", False))
        assert Program(program.as_text()).kernels() == kernels
    assert set(re.findall(r"(\d+) bytes spill", "".join(capfd.readouterr()))) == {"0"}
