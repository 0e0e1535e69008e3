from eaglejax.kvcache.manager import KVCacheManager
from eaglejax.kvcache.specs import PoolSizes

HASHES = [bytes([page]) for page in range(10)]


def ledger_after_reading(pages):
    """Pages of 4 and a window of 6, so a hit needs its last 2 pages in the sliding table."""
    kv_manager = KVCacheManager(PoolSizes(4, 40, sliding=((6, 12),)))
    lease = kv_manager.open([], 0, 4 * pages)
    assert kv_manager.grow(lease, 4 * pages)
    kv_manager.publish(lease, HASHES, 4 * pages)
    return kv_manager, lease


def test_a_hit_holds_every_full_page_but_only_the_windows_sliding_ones():
    kv_manager, lease = ledger_after_reading(10)
    kv_manager.close(lease)
    hit = kv_manager.open(HASHES, kv_manager.match(HASHES), 41)
    assert kv_manager.held == [11, 3]
    assert hit.rows[0][:10] == lease.rows[0][:10]
    assert hit.rows[1][8:10] == lease.rows[1][8:10]


def test_a_hit_falls_back_to_the_last_window_that_is_still_cached():
    kv_manager, lease = ledger_after_reading(10)
    kv_manager.slide(lease, computed=40)  # all but pages 8 and 9
    evict = kv_manager.allocators[1].take
    evict(2 + 3)  # the free pages, then 7, 6 and 5
    assert [kv_manager.match(HASHES[:n]) for n in (10, 9, 5)] == [10, 5, 5]
    evict(5)
    assert [kv_manager.match(HASHES[:n]) for n in (10, 9)] == [10, 0]


def test_a_table_that_is_short_of_pages_leaves_the_others_untouched():
    kv_manager, lease = ledger_after_reading(10)
    assert kv_manager.held == [11, 10]
    assert not kv_manager.grow(lease, 13 * 4)
    assert kv_manager.grow(lease, 11 * 4)
    assert kv_manager.open([], 0, 20) is None
    assert kv_manager.held == [11, 11]
