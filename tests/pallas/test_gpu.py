"""How the GPU kernel divides its work."""

from eaglejax.pallas import gpu


def test_only_long_contexts_with_few_queries_are_split():
    assert gpu.count_splits(programs=8, max_slots=8192) == gpu.MAX_SPLITS
    assert gpu.count_splits(programs=8, max_slots=128) == 1
    assert gpu.count_splits(programs=1024, max_slots=8192) == 1
