"""The TPU kernel under the interpreter that simulates memories, copies and semaphores."""

import jax
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from eaglejax.pallas.attention import tpu
from tests.pallas.cases import IDLE, Case, assert_close, decode, prompt, tree

# Tiles of 1, 2 and 3 steps follow each other, so a tile's first copy goes to either buffer.
MIXED = Case((IDLE, decode(70), prompt(9), IDLE, tree(5, 30), decode(200)), window=72)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tpu, "MAX_BLOCK_ROWS", 16)
    monkeypatch.setattr(tpu, "MAX_BLOCK_SLOTS", 32)
    yield
    pltpu.reset_tpu_interpret_mode_state()


@pytest.mark.parametrize(
    ("case", "copies"),
    [(MIXED, "on_wait"), (MIXED, "eager"), (Case((IDLE,)), "eager")],
    ids=["late copies", "early copies", "only padding"],
)
def test_stays_in_bounds_and_has_no_races(case, copies, capsys):
    checks = pltpu.InterpretParams(
        dma_execution_mode=copies,
        detect_races=True,
        out_of_bounds_reads="raise",
        uninitialized_memory="nan",
    )
    arguments, expected = case.build()
    out = jax.jit(lambda *arrays: tpu.attend(*arrays, case.scale, interpret=checks))(*arguments)
    assert_close(out, expected)
    # The interpreter only prints a race, or a copy that nothing waited for.
    assert not interpret_pallas_call.races.races_found
    assert not capsys.readouterr().out
