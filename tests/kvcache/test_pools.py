from dataclasses import replace

import jax
import pytest

from eaglejax.kvcache.pools import KVCache
from eaglejax.kvcache.specs import KVSpec, PoolSizes
from tests.tiny import LATENT, RECURRENT, tiny_layer, tiny_pair

FULL = KVSpec(2, 8, "float32", window=None, is_draft=False)
TARGET = [FULL, replace(FULL, window=4), FULL]
HEAD = [replace(FULL, is_draft=True)]


def test_layers_with_equal_specs_form_a_group_and_each_gets_its_own_pool_back():
    cache = KVCache.empty(TARGET + HEAD, PoolSizes(page_size=4, pages=3))
    assert [len(group) for group in cache.groups] == [2, 1, 1]
    cache = cache.with_pools(TARGET, [pool + i for i, pool in enumerate(cache.pools(TARGET), 1)])
    assert [int(pool.max()) for pool in cache.pools(TARGET) + cache.pools(HEAD)] == [1, 2, 3, 0]


@pytest.mark.parametrize("layer", [tiny_layer(), LATENT], ids=["keys and values", "latent"])
def test_a_draft_layer_that_is_just_like_the_targets_is_told_apart_by_its_own_word(layer):
    target, head = tiny_pair(RECURRENT, layer)
    (_, theirs), (own,) = target.kv_specs, head.kv_specs
    assert own == replace(theirs, is_draft=True) != theirs
    for layers in (target.kv_specs + head.kv_specs, head.kv_specs + target.kv_specs):
        cache = KVCache.empty(layers, PoolSizes(page_size=4, pages=3))
        cache = cache.with_pools([own], [pool + 1 for pool in cache.pools([own])])
        assert not any(pool.any() for pool in jax.tree.leaves(cache.pools(target.kv_specs)))
        assert [int(pool.min()) for pool in jax.tree.leaves(cache.draft_part())] == [1]
