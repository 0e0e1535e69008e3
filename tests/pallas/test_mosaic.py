"""The Mosaic GPU kernel's pipeline: on its card, or under the interpreter that looks for races."""

import jax
import pytest

from eaglejax.ops.attention import tiling
from eaglejax.ops.attention.tiling import split_into_tiles
from eaglejax.pallas.attention import mosaic
from eaglejax.pallas.attention.mosaic_jobs import BLOCK_ROWS, find_spans
from eaglejax.pallas.attention.mosaic_refs import interpreter
from tests.pallas.cases import MOSAIC_RUNS, ON_GPU, Case, assert_close, decode, prompt, tree


def test_only_the_edges_of_a_window_are_masked():
    case = Case((decode(700), prompt(10, cached=1020)), window=300)
    (q, _, seen), _ = case.build()
    _, _, tiles = split_into_tiles(q, case.kv_heads, seen, BLOCK_ROWS)
    slots = [(span[:2] * 64).tolist() for span in find_spans(tiles, seen, 2, block_slots=64)]
    assert slots == [[384, 704], [448, 768], [640, 960], [704, 1088]]


if MOSAIC_RUNS:

    @pytest.mark.parametrize(("stages", "block_slots"), [(3, 64), (2, 128)])
    def test_programs_reuse_their_stages_without_races(monkeypatch, stages, block_slots):
        """Two programs take jobs of more steps than there are stages, and of fewer."""
        sizes = {"STAGES": stages, "BLOCK_SLOTS": block_slots, "MAX_PROGRAMS": 2}
        for name, size in sizes.items():
            monkeypatch.setattr(mosaic, name, size)
        monkeypatch.setattr(tiling, "MAX_SPLITS", 1)
        runs = prompt(17, 500), decode(3), tree(6, 260), decode(70)
        case = Case(runs, kv_heads=1, dtype="bfloat16", window=400)
        arguments, expected = case.build()
        checks = None if ON_GPU else interpreter(detect_races=True)

        out = jax.jit(lambda *arrays: mosaic.attend(*arrays, case.scale, checks))(*arguments)
        assert_close(out, expected)
        if checks:  # the interpreter only prints a race
            from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import get_races

            assert not get_races().races_found
