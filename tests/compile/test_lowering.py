"""The engine's steps, lowered from shapes alone."""

import jax
import numpy as np
import pytest

from eaglejax.compile import key
from eaglejax.compile.key import COMPILER_OPTIONS, step_options
from eaglejax.config import PLAIN
from eaglejax.decode.state import Models, RoundSettings
from eaglejax.draft.base import Drafter
from eaglejax.engine.inputs import Size, StepInputs, no_request, packed_request
from eaglejax.engine.memory import Capacity
from eaglejax.engine.programs import FlatState, lower
from eaglejax.engine.steps import ADD_REQUEST, INIT_STATE
from eaglejax.utils.system import allowed_cores
from tests.goldens import golden

SETTINGS = RoundSettings(PLAIN, "auto", 16)
ROOM = StepInputs(Capacity(8, sequences=2, step_tokens=4, page_size=4, pages=3), PLAIN, 96)


def shapes(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


@pytest.fixture
def models():
    return shapes(Models(golden().target, Drafter()))


def test_steps_lower_with_no_weights_and_no_device(models):
    lowered = lower(INIT_STATE, Size(), models, SETTINGS, FlatState(None), ROOM, platform="tpu")
    _, buffers = shapes(lowered.out_info)
    assert buffers.state.sequences.tokens.shape == (2, 8)
    row = shapes(packed_request(no_request(8), 8, ROOM.vocab_size))
    lowered = lower(ADD_REQUEST, Size(), models, SETTINGS, FlatState(buffers), row, platform="cuda")
    assert "module @jit_add_request" in lowered.as_text()


@pytest.mark.cpu_only
def test_the_compiler_options_reach_xla(models, monkeypatch):
    monkeypatch.setitem(COMPILER_OPTIONS, "cpu", {"xla_no_such_option": True})
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_option"):
        lower(INIT_STATE, Size(), models, SETTINGS, FlatState(None), ROOM, platform="cpu").compile()


@pytest.mark.cpu_only
@pytest.mark.skipif(allowed_cores() == 1, reason="XLA splits no loop on one core")
@pytest.mark.parametrize(("cores", "is_split"), [(2, False), (4, False), (5, True)])
def test_loops_are_split_over_threads_only_with_many_cores(monkeypatch, cores, is_split):
    """XLA ignores the name of a pass that it does not have, so look at what it compiled."""
    monkeypatch.setattr(key, "usable_cores", lambda: cores)
    loop = jax.jit(jax.nn.silu, compiler_options=step_options("cpu"))
    program = loop.lower(np.zeros((256, 1536), np.float32)).compile().as_text()
    assert ("outer_dimension_partitions" in program) == is_split
