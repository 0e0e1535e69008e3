"""Work follows the live queries and pages, not the size of the tables."""

import numpy as np

from eaglejax.ops.attention.tiling import split_into_tiles
from tests.pallas.cases import IDLE, Case, decode, prompt


def test_tiles_cover_only_live_rows_and_visible_slots():
    case = Case((IDLE, decode(500), IDLE, IDLE, prompt(100), IDLE), window=10, padding=90)
    (q, _, seen), _ = case.build()
    _, _, tiles = split_into_tiles(q, case.kv_heads, seen, block_rows=128)

    live, *fields = tiles
    assert live[0] == 3
    assert np.transpose(fields)[:3].tolist() == [
        # sequence, block, rows, slots (rounded up to the end of the last query's word of bits)
        [1, 0, 0, 2, 491, 501],
        [4, 0, 2, 128, 0, 62 + 32],
        [4, 1, 128, 202, 54, 100],
    ]
    np.testing.assert_array_equal(tiles.first_slot[3:], tiles.end_slot[3:])
    np.testing.assert_array_equal(tiles.first_row[3:], tiles.end_row[3:])
