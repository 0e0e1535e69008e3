from dataclasses import replace

from eaglejax.kvcache.pools import KVCache
from eaglejax.kvcache.sizes import PoolSizes
from eaglejax.kvcache.specs import KVSpec

FULL = KVSpec(2, 8, "float32", window=None, is_draft=False)
TARGET = [FULL, replace(FULL, window=4), FULL]
HEAD = [replace(FULL, is_draft=True)]


def test_layers_with_equal_specs_form_a_group_and_each_gets_its_own_pool_back():
    cache = KVCache.empty(TARGET + HEAD, PoolSizes(page_size=4, pages=3))
    assert [len(group) for group in cache.groups] == [2, 1, 1]
    cache = cache.with_pools(TARGET, [pool + i for i, pool in enumerate(cache.pools(TARGET), 1)])
    assert [int(pool.max()) for pool in cache.pools(TARGET) + cache.pools(HEAD)] == [1, 2, 3, 0]
