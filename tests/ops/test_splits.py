"""How the GPU kernels divide their work."""

from types import SimpleNamespace

import numpy as np
import pytest

from eaglejax.ops.attention.tiling import MAX_SPLITS, Splits, nth_job


@pytest.mark.parametrize(
    ("tiles", "max_slots", "expected"), [(1, 8192, MAX_SPLITS), (1, 128, 1), (128, 8192, 1)]
)
def test_only_long_contexts_with_few_queries_are_split(tiles, max_slots, expected):
    live = SimpleNamespace(live=np.int32([tiles]))
    assert Splits.of(live, kv_heads=8, blocks=1, max_slots=max_slots).count == expected


@pytest.mark.parametrize(("tiles", "kv_heads", "blocks"), [(33, 8, 2), (1, 3, 1), (159, 8, 32)])
def test_the_grid_holds_every_job_of_the_live_tiles_once(tiles, kv_heads, blocks):
    for live in {1, min(3, tiles), tiles}:
        splits = Splits.of(SimpleNamespace(live=np.int32([live])), kv_heads, blocks, 8192)
        programs = np.arange(splits.most_jobs(tiles, kv_heads), dtype=np.int32)
        jobs = np.stack(nth_job(programs, kv_heads, splits.count), 1).tolist()
        expected = np.ndindex(live, kv_heads, int(splits.count[0]))
        assert sorted(tuple(job) for job in jobs if job[0] < live) == list(expected)
