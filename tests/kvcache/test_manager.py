from eaglejax.kvcache.manager import KVCacheManager
from eaglejax.kvcache.specs import PoolSizes

HASHES = [bytes([page]) for page in range(10)]


def manager_after_prefill(num_pages):
    """Pages of 4 and a window of 6, so a hit needs its last 2 pages in the sliding table."""
    kv_manager = KVCacheManager(PoolSizes(4, 40, sliding=((6, 12),)))
    pages = kv_manager.allocate([], 0, 4 * num_pages)
    assert kv_manager.grow(pages, 4 * num_pages)
    kv_manager.cache_full_pages(pages, HASHES, 4 * num_pages)
    return kv_manager, pages


def test_a_hit_holds_every_full_page_but_only_the_windows_sliding_ones():
    kv_manager, pages = manager_after_prefill(10)
    kv_manager.free(pages)
    hit = kv_manager.allocate(HASHES, kv_manager.find_cached_prefix(HASHES), 41)
    assert kv_manager.used_pages == [11, 3]
    assert hit.page_ids[0][:10] == pages.page_ids[0][:10]
    assert hit.page_ids[1][8:10] == pages.page_ids[1][8:10]


def test_a_hit_falls_back_to_the_last_window_that_is_still_cached():
    kv_manager, pages = manager_after_prefill(10)
    kv_manager.free_passed(pages, computed=40)  # all but pages 8 and 9
    evict = kv_manager.allocators[1].allocate
    evict(2 + 3)  # the free pages, then 7, 6 and 5
    assert [kv_manager.find_cached_prefix(HASHES[:n]) for n in (10, 9, 5)] == [10, 5, 5]
    evict(5)
    assert [kv_manager.find_cached_prefix(HASHES[:n]) for n in (10, 9)] == [10, 0]


def test_a_table_that_is_short_of_pages_leaves_the_others_untouched():
    kv_manager, pages = manager_after_prefill(10)
    assert kv_manager.used_pages == [11, 10]
    assert not kv_manager.grow(pages, 13 * 4)
    assert kv_manager.grow(pages, 11 * 4)
    assert kv_manager.allocate([], 0, 20) is None
    assert kv_manager.used_pages == [11, 11]
